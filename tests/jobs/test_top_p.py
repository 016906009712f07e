"""Whole runs with top-k and top-p, whose kept sets must reach whichever rank trains on them."""

import math

import pytest

from tests import forked
from tests.processes import records

EVERY_PASS = "algorithm.name=ppo algorithm.kl=0.1 algorithm.entropy=0.01 algorithm.mini_batches=2 rollout.audit=true"


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (4, f"{EVERY_PASS} parallel.expert=2 parallel.pipeline=2"),
        (3, "rollout.prompts=2 rollout.samples=2 algorithm.mini_batches=2 algorithm.entropy=0.1"),
        (2, "rollout.max_staleness=1 rollout.speculation.method=lookup eval.every=1 eval.temperature=1 eval.top_p=0.5"),
        (2, "rollout.exact=false rollout.replay_routing=true parallel.expert=2 rollout.expert_parallel=2"),
    ],
    ids=["pipeline", "idle-rank", "overlap", "inexact"],
)
def test_a_run_trains_within_the_kept_sets(tmp_path, ranks, settings):
    truncating = ["steps=2", "rollout.top_k=4", "rollout.top_p=0.6"]
    forked.finish_ranks(forked.start_ranks(ranks, tmp_path, *truncating, *settings.split()))
    rows = records(tmp_path)
    gaps = [row["logprob_gap_max"] for row in rows if row["logprob_gap_tokens"]]
    assert gaps and max(gaps) <= (0.1 if "exact=false" in settings else 0)
    assert all(0 < row["entropy"] < math.log(4) for row in rows)
    assert any(row["grad_norm"] > 0 for row in rows)
