"""Sampling and training at once, on real processes."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from nvfp4_rl.distributed import transport
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.transport import Bridge
from nvfp4_rl.distributed.world import Rendezvous
from nvfp4_rl.errors import Outage
from tests.processes import ROOT, records, train

OVERLAP = ["rollout.max_staleness=40", "rollout.prompts=2", "rollout.samples=2", "rollout.max_tokens=2"]


def test_an_episode_outlasts_dozens_of_updates(tmp_path):
    settings = [f"data.environment={ROOT}/tests/rewards.py:one_long_episode", f"data.environment_kwargs.run={tmp_path}"]
    train(tmp_path, *OVERLAP, *settings, "steps=42", "rollout.max_episode_tokens=4000", ranks=2)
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


def test_a_sampler_that_falls_silent_is_noticed(monkeypatch):
    store, trainer, _ = bridge_ends()
    now = [0.0]
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: now[0]))
    for now[0] in (0.0, 100.0, 200.0):
        store.add("beat 1", 1)
        trainer.check_beats(StopSignal())
    now[0] += 61
    with pytest.raises(Outage, match="sampler 1 has been silent"):
        trainer.check_beats(StopSignal())


def test_the_job_fails_when_a_sampler_dies(tmp_path):
    result = train(tmp_path, *OVERLAP, "data.reward=tests.rewards:fatal", ranks=2, check=False)
    assert result.returncode != 0
    assert "SIGKILL" in result.stdout


def test_the_job_fails_when_the_trainer_does(tmp_path):
    result = train(tmp_path, *OVERLAP, "data.max_prompt_tokens=1", ranks=2, check=False)
    assert result.returncode != 0
    assert "every prompt in generated:addition has more tokens" in result.stdout
