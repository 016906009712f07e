"""Sampling and training at once, on real processes."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nvfp4_rl.distributed import transport
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.transport import Bridge
from nvfp4_rl.distributed.world import Rendezvous
from nvfp4_rl.errors import Outage, UserError
from nvfp4_rl.rollout import overlap
from nvfp4_rl.rollout.overlap import RemoteSamplers
from tests import faults, forked
from tests.processes import ROOT, records, train

OVERLAP = ["rollout.max_staleness=40", "rollout.prompts=2", "rollout.samples=2", "rollout.max_tokens=2"]


@pytest.mark.long
def test_an_episode_outlasts_dozens_of_updates(tmp_path):
    settings = [f"data.environment={ROOT}/tests/rewards.py:one_long_episode", f"data.environment_kwargs.run={tmp_path}"]
    train(tmp_path, *OVERLAP, *settings, "steps=42", "data.concurrency=1", "rollout.max_episode_tokens=4000", ranks=2)
    rows = records(tmp_path)
    assert [row["step"] for row in rows] == list(range(1, 43))
    assert 24 <= max(row["staleness_max"] for row in rows) <= 40
    assert {row["logprob_gap_max"] for row in rows} <= {0, None}
    assert any(row["logprob_gap_tokens"] for row in rows)


def bridge_ends():
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(2) as ranks:
        return store, *ranks.map(lambda rank: Bridge(Rendezvous(store, rank, 2), torch.device("cpu")), range(2))


def test_the_bridge_carries_large_messages_and_weights():
    _, trainer, sampler = bridge_ends()
    message = bytes(range(256)) * 40_000
    trainer.send(1, message)
    assert list(sampler.received()) == [message]
    with ThreadPoolExecutor(2) as ranks:
        _, arrived = ranks.map(Bridge.broadcast, (trainer, sampler), ([torch.arange(3.0)], [torch.zeros(3)]))
    assert arrived[0].tolist() == [0, 1, 2]


def test_a_message_without_the_bridges_key_is_not_read():
    _, trainer, sampler = bridge_ends()
    trainer._key = bridge_ends()[1]._key
    trainer.send(1, "from another job")
    with pytest.raises(Outage, match="none of its ranks has sent"):
        list(sampler.received())


def test_a_sampler_that_falls_silent_is_noticed(monkeypatch):
    store, trainer, _ = bridge_ends()
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(transport, "time", clock)
    for _ in range(3):
        clock.now += 100
        store.add("beat 1", 1)
        trainer.check_beats(StopSignal())
    clock.now += 61
    with pytest.raises(Outage, match="sampler 1 has been silent"):
        trainer.check_beats(StopSignal())


def lose_patience_and_the_sampler():
    """Only once the sampler has its first weights, so that a slow start cannot pass for its death."""
    update = RemoteSamplers.update

    def update_and_hurry(*arguments, **options):
        update(*arguments, **options)
        transport._SILENT_SECONDS = 3.0

    RemoteSamplers.update = update_and_hurry
    faults.die_in_the_sampler()


def test_the_trainer_fails_when_a_sampler_on_another_node_dies(tmp_path):
    ranks = forked.start_ranks(2, tmp_path, *OVERLAP, before=lose_patience_and_the_sampler)
    trainer, sampler = forked.finish_ranks(ranks, check=False)
    assert sampler.returncode == -signal.SIGKILL
    assert (trainer.returncode, "sampler 1 has been silent" in trainer.stdout) == (1, True), trainer.stdout


def test_a_sampler_on_another_node_ends_when_the_trainer_fails(tmp_path):
    ranks = forked.start_ranks(2, tmp_path, *OVERLAP, "data.max_prompt_tokens=1")
    trainer, sampler = forked.finish_ranks(ranks, check=False)
    assert trainer.returncode == 2
    assert "every prompt in generated:addition has more tokens" in trainer.stdout
    assert sampler.returncode == 0, sampler.stdout


def stall_the_sampler_once_the_trainer_has_saved():
    received = Bridge.received

    def received_late(bridge):
        if bridge.ranks.rank and Path("checkpoints/step_00000001").exists():
            time.sleep(1)
        return received(bridge)

    def close_once_it_stalls(samplers, close=RemoteSamplers.close):
        time.sleep(0.2)
        close(samplers)

    Bridge.received, RemoteSamplers.close = received_late, close_once_it_stalls


@pytest.mark.long
def test_a_slow_sampler_hears_that_the_job_is_done(tmp_path):
    stalling = {"cwd": tmp_path, "before": stall_the_sampler_once_the_trainer_has_saved}
    ranks = forked.start_ranks(2, tmp_path, *OVERLAP, "steps=1", "eval.prompts=1", **stalling)
    assert [each.returncode for each in forked.finish_ranks(ranks, check=False)] == [0, 0]


def fail_within_an_update():
    def fail(*_):
        raise UserError("no weights")

    overlap.gather_on_first_rank = fail
    Bridge.wait_until_all_have_left = lambda *_: print("waited")


@pytest.mark.long
def test_a_trainer_that_fails_within_an_update_does_not_wait_for_its_samplers(tmp_path):
    ranks = forked.start_ranks(2, tmp_path, *OVERLAP, before=fail_within_an_update)
    trainer, _ = forked.finish_ranks(ranks, check=False)
    assert (trainer.returncode, "no weights" in trainer.stdout, "waited" in trainer.stdout) == (2, True, False)


@pytest.mark.long
def test_fp8_attention_and_cache_travel_from_a_pipeline_to_a_remote_sampler(tmp_path):
    layout = ["parallel.pipeline=2", "rollout.max_staleness=1", "rollout.sampler_ranks=1", "rollout.audit=true"]
    forked.finish_ranks(forked.start_ranks(3, tmp_path, "precision=nvfp4_long", "steps=2", *layout))
    assert {row["logprob_gap_max"] for row in records(tmp_path) if row["logprob_gap_tokens"]} == {0}
