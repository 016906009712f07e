"""The start of the quickstart's curve. `test_quickstart.py` has the whole, and explains the tolerances."""

import pytest

from tests import forked
from tests.jobs.test_quickstart import STORED
from tests.processes import records


def test_the_quickstart_keeps_its_first_losses_and_goes_on_to_rl_without_a_gap(tmp_path):
    # Up to step 40 of 800, the cosine is within 0.2% of a constant.
    settings = ["pretrain.steps=40", "pretrain.optimizer.schedule=constant", "steps=2", "eval.prompts=8"]
    forked.train(tmp_path, "launch.device=cpu", *settings, recipe="quickstart.yaml")
    losses = [row["loss"] for row in records(tmp_path, "pretrain")]
    assert losses[:15] == pytest.approx(STORED["first losses"][:15], abs=0.012)
    assert losses == pytest.approx(STORED["first losses"], abs=0.05)
    assert [row["logprob_gap_max"] for row in records(tmp_path)] == [0, 0]
