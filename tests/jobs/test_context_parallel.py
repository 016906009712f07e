"""Whole jobs whose ranks share each micro-batch."""

import pytest

from tests import forked
from tests.processes import TINY, records

SETTINGS = ["steps=2", "algorithm.name=ppo", "algorithm.kl=0.1", "rollout.speculation.method=drafter"]
SHARED = ["parallel.context=2", "trainer.recompute=true", "trainer.offload_activations=true"]


@pytest.mark.long
def test_it_learns_what_one_rank_does_and_resumes_without_it(tmp_path):
    forked.train(tmp_path / "one", *SETTINGS)
    forked.finish_ranks(forked.start_ranks(2, tmp_path / "two", *SETTINGS, *SHARED))
    one, two = (records(tmp_path / name) for name in ("one", "two"))
    for name in ("reward", "tokens", "loss", "value_loss", "entropy", "grad_norm"):
        assert two[0][name] == pytest.approx(one[0][name], rel=2e-3), name
    assert all(row["drafter_loss"] > 0 for row in two)
    forked.finish_ranks(forked.start_ranks(2, tmp_path / "two", *SETTINGS, "steps=3"))
    assert [row["logprob_gap_max"] for row in records(tmp_path / "two")] == [0, 0, 0]


@pytest.mark.long
def test_eval_takes_a_recipe_whose_sampler_ranks_make_up_no_context_group(tmp_path):
    forked.train(tmp_path, "steps=1")
    settings = [f"output_dir={tmp_path}", "parallel.context=2", "rollout.max_staleness=1"]
    output = forked.python("-m", "nvfp4_rl", "eval", TINY, *settings, ranks=3).stdout
    assert f'"reward": {records(tmp_path, "eval")[-1]["reward"]}' in output
