"""Short runs of the presets and stages, in real processes."""

import pytest

from nvfp4_rl.config.paths import SHIPPED
from tests import forked
from tests.processes import TINY, python_command, records, run


@pytest.mark.long
def test_every_preset_pretrains_and_reinforces(tmp_path):
    presets = sorted((SHIPPED / "precision").glob("*.yaml"))
    for preset in presets:
        text = (
            f"extends: [{TINY}, {preset}]\noutput_dir: {tmp_path / preset.stem}\nsteps: 2\nlaunch: {{device: auto}}\n"
        )
        first = "bf16" if "scale_search" in preset.read_text() else preset.stem  # a search needs a trained model
        (tmp_path / preset.name).write_text(text + f"pretrain: {{steps: 2, precision: {first}}}")
    program = "import sys, nvfp4_rl.commands.main as m; sys.exit(max(m.nvfp4_rl(['train', r]) for r in sys.argv[1:]))"
    run(python_command("-c", program, *(tmp_path / preset.name for preset in presets)))
    last = {preset.stem: records(tmp_path / preset.stem)[-1] for preset in presets}
    assert len({row["grad_norm"] for row in last.values()} - {0, None}) == len(presets)
    assert {name for name, row in last.items() if row["logprob_gap_max"] > 0} == {"nvfp4_pretrain"}


def test_evaluations_are_as_long_as_asked_and_log_what_was_cut_off(tmp_path):
    forked.train(tmp_path, "steps=1", "eval.max_tokens=20")
    assert records(tmp_path)[0]["response_length"] <= 6
    assert [(row["response_length"], row["truncated_share"]) for row in records(tmp_path, "eval")] == [(20, 1)] * 2
