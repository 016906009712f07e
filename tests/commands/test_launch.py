"""`nemo-run launch`, through real NeMo-Run experiments."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nvfp4_rl.config.load import load_recipe
from tests.processes import ENVIRONMENT, TINY, records, run

pytest.importorskip("nemo_run")
LAUNCH = [str(Path(sys.executable).with_name("nemo-run")), "launch"]
HOSTILE = 'it\'s "$(touch pwned)" `touch pwned` ${HOME} /nemo_run \\ é 🙂\n%s; #'


@pytest.fixture
def place(tmp_path):
    return {"cwd": tmp_path, "env": ENVIRONMENT | {"NEMORUN_HOME": str(tmp_path / "nemo")}}


def test_pretraining_hands_over_to_rl_with_relative_paths_and_text_intact(tmp_path, place):
    rows = [{"question": f"{n}+1=", "answer": str(n + 1)} for n in range(20)]
    (tmp_path / "my data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = ["output_dir=my run", "data.path=my data.jsonl", "pretrain.steps=3", f"data.instruction={HOSTILE}"]
    output = run([*LAUNCH, TINY, *settings], **place).stdout
    assert "rl [####################] 4/4  reward" in output
    assert "Held-out accuracy:" in output
    folder = tmp_path / "my run"
    assert [(row["step"], row["logprob_gap_max"]) for row in records(folder)] == [(1, 0), (2, 0), (3, 0), (4, 0)]
    assert [row["step"] for row in records(folder, "eval")] == [0, 4]
    assert records(folder, "episodes")[0]["prompt"].endswith(HOSTILE)
    assert load_recipe(folder / "recipe.yaml").data.instruction == HOSTILE
    assert not list(tmp_path.rglob("pwned"))


def test_a_failing_job_gives_its_log_and_a_non_zero_status(place):
    result = run([*LAUNCH, TINY, "output_dir=run", "data.reward=tests.rewards:broken"], check=False, **place)
    assert result.returncode == 1
    assert "this reward is broken" in result.stdout


def test_ctrl_c_saves_and_leaves_no_process(tmp_path, place):
    command = [*LAUNCH, TINY, "output_dir=run", "steps=100000", "parallel.expert=2", "launch.processes=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **place) as launcher:
        try:
            assert any(line.startswith("rl [") for line in launcher.stdout)
            job = psutil.Process(launcher.pid).children(recursive=True)
            second = run([*LAUNCH, TINY, "output_dir=run"], check=False, **place)
        finally:
            launcher.send_signal(signal.SIGINT)
            try:
                output = launcher.communicate(timeout=60)[0]
            finally:
                launcher.send_signal(signal.SIGINT)  # the second one kills a job that is still there
    assert "another job is using" in second.stdout
    assert (launcher.returncode, "Traceback" in output) == (130, False), output
    assert len(job) >= 3
    assert not [process for process in job if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
    assert (tmp_path / f"run/checkpoints/step_{records(tmp_path / 'run')[-1]['step']:08}").is_dir()


def test_a_dry_run_of_the_flagship_prints_its_batch_script(tmp_path, place):
    site = Path(TINY).parent.parent / "launch/sites/example.yaml"
    (tmp_path / "mine.yaml").write_text(f"extends: [recipes/qwen3_moe_nvfp4_rl.yaml, {site}]")
    script = run([*LAUNCH, "mine.yaml", "--dry-run", "launch.slurm.time=0:30:00"], **place).stdout
    for line in ("--nodes=2", "--gpus-per-node=8", "--time=0:30:00", "--account=my-account", "--signal=URG@300"):
        assert f"#SBATCH {line}\n" in script
    assert "--container-image /shared/images/nvfp4-rl.sqsh" in script
    assert "--nnodes 2 --nproc-per-node 8" in script
    assert not (tmp_path / "runs").exists()
