"""Whole jobs with `rollout.expert_parallel`, over gloo and over NCCL."""

import json

import pytest
import torch

from tests import faults, forked
from tests.processes import ROOT, TINY, python_command, records, run, train, wait_until

SHARED = "rollout.expert_parallel=2"
# Five problems, so that the ranks' loads differ.
SAVED = ["eval.prompts=5", "eval.temperature=1", "eval.save_responses=true", "rollout.audit=true"]


def run_job(folder, device, ranks, *settings):
    if device.type == "cuda":
        train(folder, *SAVED, *settings, "launch.device=cuda", ranks=ranks, device="cuda")
    else:
        forked.finish_ranks(forked.start_ranks(ranks, folder, *SAVED, *settings))
    return min((folder / "responses").iterdir()).read_text()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module")
def expected(tmp_path_factory, device):
    """The responses of a lone sampler, before any training."""
    responses = run_job(tmp_path_factory.mktemp("alone"), device, 1, "steps=1")
    assert len({json.loads(line)["response"] for line in responses.splitlines()}) == 5
    return responses


def test_a_group_that_takes_turns_with_the_trainer_samples_what_one_rank_does(tmp_path, device, expected):
    in_turns = [SHARED, "parallel.expert=2", "rollout.release_memory=true", "steps=2"]
    assert run_job(tmp_path, device, 2, *in_turns) == expected
    assert [row["logprob_gap_max"] for row in records(tmp_path)] == [0, 0]


@pytest.mark.long
def test_a_group_that_overlaps_with_the_trainer_samples_what_one_rank_does(tmp_path, device, expected):
    overlap = [SHARED, "parallel.expert=2", "rollout.max_staleness=2", "rollout.sampler_ranks=2", "steps=4"]
    assert run_job(tmp_path, device, 4, *overlap, "optimizer.lr=1e-2") == expected
    assert {row["logprob_gap_max"] for row in records(tmp_path) if row["logprob_gap_tokens"]} == {0}

    # Later tokens are stale and have no gap, so one rank reads the last checkpoint and repeats the last evaluation.
    last = max((tmp_path / "responses").iterdir()).read_text()
    measuring = ["eval", TINY, f"output_dir={tmp_path}", *SAVED, f"launch.device={device.type}"]
    run(python_command("-m", "nvfp4_rl", *measuring))
    (repeated,) = (tmp_path / "responses").glob("eval-*")
    assert repeated.read_text() == last != expected


@pytest.mark.long
@pytest.mark.parametrize("overlap", [[], ["rollout.max_staleness=1"]], ids=["in-turns", "overlap"])
def test_a_failure_on_one_member_ends_the_job_with_its_cause(tmp_path, overlap):
    settings = [SHARED, f"data.reward={ROOT}/tests/rewards.py:broken", "eval.prompts=1", *overlap]
    first, *_ = forked.finish_ranks(forked.start_ranks(4, tmp_path, *settings), check=False)
    assert (first.returncode, "this reward is broken" in first.stdout) == (2, True)


def test_with_overlap_a_member_that_runs_out_of_memory_costs_no_step(tmp_path):
    settings = [SHARED, "rollout.max_staleness=1", "rollout.sampler_ranks=2", "steps=50"]
    ranks = forked.start_ranks(3, tmp_path, *settings, before=faults.run_out_of_memory_in_rollout_3)
    trainer, *members = forked.finish_ranks(ranks, check=False)
    assert (trainer.returncode != 0, "All completed steps are saved" in trainer.stdout) == (True, True)
    assert any("out of memory" in member.stdout for member in members)
    assert (tmp_path / f"checkpoints/step_{len(records(tmp_path)):08}").is_dir()


def test_a_signal_to_one_member_saves_the_run(tmp_path):
    ranks = forked.start_ranks(2, tmp_path, SHARED, "steps=10000")
    wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and records(tmp_path))
    ranks[1].process.terminate()
    assert "All completed steps are saved" in forked.finish_ranks(ranks, check=False)[0].stdout
    assert (tmp_path / f"checkpoints/step_{len(records(tmp_path)):08}").is_dir()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"{SHARED} launch.processes=3", "must divide the number of ranks that sample, 3"),
        (f"{SHARED} launch.processes=2 rollout.max_staleness=1", "must divide the number of ranks that sample, 1"),
        ("launch.processes=3 rollout.expert_parallel=3", "must divide the model's"),
        (
            f"{SHARED} launch.processes=2 rollout.exact=false precision.activation_scale=tensor",
            "needs activation_scale",
        ),
    ],
)
def test_an_expert_parallel_group_that_cannot_be_is_refused(settings, message):
    result = forked.nvfp4_rl("plan", TINY, *settings.split(), check=False)
    assert (result.returncode, f"rollout.expert_parallel: {message}" in result.stdout) == (2, True), result.stdout
