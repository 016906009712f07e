"""Episodes that outlast a step, on ranks that both sample and train."""

import pytest

from tests import forked
from tests.processes import ROOT, records, train

STALE = [
    f"data.environment={ROOT}/tests/rewards.py:one_turn_or_many",
    "rollout.max_staleness=2",
    "rollout.sampler_ranks=0",
    "rollout.prompts=2",
    "rollout.samples=2",
    "rollout.max_in_flight=3",  # one group outlasts each step, so one of the next two is new, whatever the timing
    "rollout.max_tokens=5",
    "rollout.max_episode_tokens=80",
    "rollout.audit=true",
    "eval.prompts=1",
    "steps=5",
]


def assert_aged_and_exact(rows):
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5]
    assert 1 <= max(row["staleness_max"] for row in rows) <= 2
    assert all(row["logprob_gap_tokens"] for row in rows)
    assert {row["logprob_gap_max"] for row in rows} == {0}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, "lora.rank=4 rollout.keep_cache=true"),
        pytest.param(
            2, "parallel.expert=2 rollout.expert_parallel=2 rollout.release_memory=true", marks=pytest.mark.long
        ),
        pytest.param(1, "rollout.speculation.method=lookup eval.every=2", marks=pytest.mark.long),
        pytest.param(2, "parallel.pipeline=2 rollout.keep_cache=true algorithm.name=ppo", marks=pytest.mark.long),
    ],
)
def test_tokens_age_no_more_than_allowed_and_fresh_ones_have_no_gap(tmp_path, ranks, settings):
    forked.finish_ranks(forked.start_ranks(ranks, tmp_path, *STALE, *settings.split()))
    assert_aged_and_exact(records(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    ["lora.rank=8 rollout.keep_cache=true", "rollout.release_memory=true rollout.speculation.method=drafter"],
)
def test_so_it_is_on_a_gpu(tmp_path, settings):
    train(tmp_path, *STALE, *settings.split(), "launch.device=cuda")
    assert_aged_and_exact(records(tmp_path))


@pytest.mark.long
def test_a_resumed_run_plays_what_was_in_flight(tmp_path):
    forked.train(tmp_path, *STALE, "steps=2")
    forked.train(tmp_path, *STALE)
    assert [row["step"] for row in records(tmp_path)] == [1, 2, 3, 4, 5]
