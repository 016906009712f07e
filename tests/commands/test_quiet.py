"""Megatron warns when it is first imported, so these commands run in processes that have imported nothing yet."""

import pytest

from tests import forked
from tests.processes import TINY, python_command, run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    forked.train(folder, "steps=1")
    return folder


@pytest.mark.parametrize(
    "command",
    ["train", *(pytest.param(name, marks=pytest.mark.long) for name in ("eval", "sensitivity", "rehearse", "export"))],
)
@pytest.mark.long
def test_no_warning_of_megatrons_buries_the_result(trained, tmp_path, command):
    arguments = {
        "train": [TINY, f"output_dir={tmp_path / 'run'}", "steps=1"],
        "eval": [TINY, f"output_dir={trained}"],
        "sensitivity": [TINY, f"output_dir={trained}", "--prompts", 2, "-o", tmp_path / "kept.yaml"],
        "rehearse": [TINY, "--steps", 1],
        "export": [trained, tmp_path / "exported", "--format", "bf16"],
    }
    output = run(python_command("-m", "nvfp4_rl", command, *arguments[command])).stdout
    assert "/megatron/core/" not in output and "/fla/" not in output
