"""The whole quickstart, against the curve that it gave when its numerics last changed on purpose."""

import json
from pathlib import Path

import pytest

from tests.processes import records, train

STORED = json.loads(Path(__file__).with_name("quickstart_curve.json").read_text())


@pytest.mark.long
def test_the_quickstart_keeps_its_curve_and_learns(tmp_path):
    train(tmp_path, "launch.device=cpu", recipe="quickstart.yaml")
    losses, steps = [row["loss"] for row in records(tmp_path, "pretrain")], records(tmp_path)
    # CPUs differ in the last bits of the backward, and that grows: only the start can be compared step by step.
    # Each tolerance is three times the difference between AVX2 and SSE kernels.
    assert losses[:15] == pytest.approx(STORED["first losses"][:15], abs=0.012)
    assert losses[:40] == pytest.approx(STORED["first losses"], abs=0.05)
    assert sum(losses[-100:]) / 100 == pytest.approx(STORED["mean of the last 100 losses"], abs=0.015)
    rewards = [sum(row["reward"] for row in steps[start : start + 20]) / 20 for start in range(0, 80, 20)]
    assert rewards == pytest.approx(STORED["mean reward of each 20 steps"], abs=0.1)
    assert_learns_without_a_gap(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["portable", "blackwell"])
def test_the_quickstart_learns_on_other_chips_kernels(tmp_path, kernels):
    train(tmp_path, "launch.device=cuda", f"launch.kernels={kernels}", recipe="quickstart.yaml")
    assert_learns_without_a_gap(tmp_path)


def assert_learns_without_a_gap(folder):
    before, after = (row["accuracy"] for row in records(folder, "eval"))
    assert after > before + 0.3
    assert {row["logprob_gap_max"] for row in records(folder)} == {0}
