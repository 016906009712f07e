"""Samplers that share their experts, against samplers that do not: on real processes, over gloo and over NCCL."""

import json

import pytest

from tests import forked
from tests.processes import python_command, run


@pytest.mark.parametrize(
    ("ranks", "layout", "ep_size"),
    [
        (2, {"expert": 2}, 2),
        (2, {"pipeline": 2}, 2),
        pytest.param(4, {"expert": 4}, 2, marks=pytest.mark.long),
        pytest.param(4, {"expert": 2}, 4, marks=pytest.mark.long),
    ],
    ids=["as-the-trainer", "across-stages", "coarser", "finer"],
)
def test_tokens_and_logprobs_are_those_of_one_rank_under_unequal_loads(device, ranks, layout, ep_size):
    arguments = ("-m", "tests.engine.lockstep_worker", json.dumps(layout), ep_size, device)
    if device.type == "cpu":
        result = forked.python(*arguments, ranks=ranks)
    else:
        result = run(python_command(*arguments, ranks=ranks, device="cuda"))
    assert "All the same" in result.stdout
