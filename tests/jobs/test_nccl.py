"""Whole jobs over NCCL. `test_layouts.py` and `test_self_check.py` have GPU cases too."""

import subprocess
from contextlib import suppress

import psutil
import pytest

from tests import faults
from tests.processes import ENVIRONMENT, HANG_SECONDS, TINY, final_weights, python_command, records, train, wait_until

pytestmark = pytest.mark.gpu
ON_GPU = ["launch.device=cuda", "rollout.audit=true"]
OVERLAP = ["rollout.max_staleness=2", "rollout.sampler_ranks=1"]
MORE_THAN_NCCL_BUFFERS = "model.config.vocab_size=400000"
FREEZING = """
import sys
from nvfp4_rl.commands.main import nvfp4_rl
from tests import faults
faults.freeze_in_a_transfer()
sys.exit(nvfp4_rl(sys.argv[1:]))
"""


def test_four_ranks_save_and_resume(tmp_path):
    settings = [*ON_GPU, "parallel.expert=2", "rollout.release_memory=true", "algorithm.name=ppo", "algorithm.kl=0.1"]
    train(tmp_path, *settings, "steps=2", ranks=4, device="cuda")
    before = final_weights(tmp_path)
    assert "Resuming from" in train(tmp_path, *settings, "steps=4", ranks=4, device="cuda").stdout
    rows = records(tmp_path)
    assert [(row["step"], row["logprob_gap_max"]) for row in rows] == [(1, 0), (2, 0), (3, 0), (4, 0)]
    assert rows[0]["kl"] == 0 < rows[2]["kl"]  # the resumed policy is the trained one, and the reference is not
    assert all(row["memory_gib"] >= row["memory_gib_train"] > 0 for row in rows)
    name = "decoder.layers.mlp.experts.experts.linear_fc1.weight"
    assert (final_weights(tmp_path)[name] != before[name]).flatten(2).any(2).all()


def test_overlap_with_two_expert_ranks(tmp_path):
    train(tmp_path, *ON_GPU, *OVERLAP, "parallel.expert=2", "steps=8", ranks=3, device="cuda")
    rows = records(tmp_path)
    assert {row["logprob_gap_max"] for row in rows if row["logprob_gap_tokens"]} == {0}
    assert max(row["staleness_max"] for row in rows) > 0
    # Tokens of version 0 alone would be exact even if no update arrived.
    assert any(row["staleness_mean"] < row["step"] - 1 for row in rows)


def test_a_sampler_that_freezes_in_a_transfer_costs_no_step(tmp_path):
    (program := tmp_path / "freezing.py").write_text(FREEZING)
    arguments = ["train", TINY, f"output_dir={tmp_path}/run", *ON_GPU, *OVERLAP, "steps=50", MORE_THAN_NCCL_BUFFERS]
    command = python_command(program, *arguments, ranks=2, device="cuda")
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, env=ENVIRONMENT, stdout=log, stderr=log) as job:
        wait_until(lambda: job.poll() is not None or "error: " in (tmp_path / "log").read_text())
        with suppress(psutil.NoSuchProcess):  # torchrun would end it too, but only after 30 seconds
            for process in reversed(psutil.Process(job.pid).children()):
                if faults.is_frozen(process.pid):
                    process.kill()
        assert job.wait(HANG_SECONDS) != 0
    output = (tmp_path / "log").read_text()
    assert "the weights could not be transferred: sampler 1 has been silent" in output, output
    assert (tmp_path / "run/checkpoints/step_00000002").is_dir(), output
