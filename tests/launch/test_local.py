"""`nemo-run launch`, through real NeMo-Run experiments."""

import json
import re
import signal
import socket

import psutil
import pytest

from nvfp4_rl.config.load import load_recipe
from tests.launch.launcher import LAUNCH, Launcher
from tests.processes import ROOT, TINY, has_ended, listening_addresses, records, run, wait_until

pytest.importorskip("nemo_run")
HOSTILE = 'it\'s "$(touch pwned)" `touch pwned` ${HOME} /nemo_run \\ é 🙂\x7f\x85\u2028\n%s; #'


@pytest.mark.long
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
    assert "Held-out accuracy:" in next(folder.glob("logs/job-*.log")).read_text()


@pytest.mark.long
def test_a_failing_job_gives_its_log_and_a_non_zero_status(place):
    result = run([*LAUNCH, TINY, "output_dir=run", "data.reward=tests.rewards:broken"], check=False, **place)
    assert result.returncode == 1
    assert "this reward is broken" in result.stdout


@pytest.mark.long
def test_a_job_that_vanishes_with_status_0_has_failed(tmp_path, place):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'train' in open('/proc/self/cmdline').read().split('\\0'): os._exit(0)"
    )
    result = run([*LAUNCH, TINY, "output_dir=run", f"launch.env.PYTHONPATH={tmp_path}"], check=False, **place)
    assert (result.returncode, "before the run was done" in result.stdout) == (1, True)


def last_step_is_saved(folder):
    return (folder / f"checkpoints/step_{records(folder)[-1]['step']:08}").is_dir()


@pytest.mark.long
def test_a_lost_terminal_ends_nothing_and_ctrl_c_saves_and_leaves_no_process(tmp_path, place):
    launcher = Launcher([TINY, "output_dir=run", "steps=100000", "parallel.expert=auto", "launch.processes=2"], place)
    try:
        launcher.wait_for("rl [")
        job = psutil.Process(launcher.process.pid).children(recursive=True)
        launcher.process.send_signal(signal.SIGHUP)
        steps = len(records(tmp_path / "run"))
        wait_until(lambda: len(records(tmp_path / "run")) > steps + 10 or launcher.process.poll() is not None)
    finally:
        status = launcher.end_with(signal.SIGINT)
    assert (status, "Traceback" in launcher.output) == (130, False), launcher.output
    assert len(job) >= 3
    assert all(has_ended(each.pid) for each in job)
    assert last_step_is_saved(tmp_path / "run")
    assert load_recipe(tmp_path / "run/recipe.yaml").parallel.expert == 2


@pytest.mark.long
def test_a_job_keeps_its_ports_and_secrets_to_itself_and_saves_on_sigterm(tmp_path, place):
    secret = "hidden-" + tmp_path.name
    (tmp_path / "mine.yaml").write_text(f"extends: {TINY}\nlaunch: {{env: {{HF_TOKEN: {secret}}}}}")
    (temporary := tmp_path / "tmp").mkdir()
    place["env"] |= {"TMPDIR": str(temporary)}
    overlap = ["launch.processes=2", "rollout.max_staleness=1"]
    launcher = Launcher(["mine.yaml", "output_dir=run", "steps=100000", *overlap], place)
    try:
        launcher.wait_for("rl [")
        (torchrun,) = psutil.Process(launcher.process.pid).children()
        assert listening_addresses(launcher.process.pid) == {"127.0.0.1"}
        assert secret not in str([each.cmdline() for each in (torchrun, *torchrun.children(recursive=True))])
        torchrun.terminate()
        launcher.process.wait()
    finally:
        launcher.end_with(signal.SIGINT)
    assert last_step_is_saved(tmp_path / "run")
    files = [path for folder in (tmp_path / "nemo", temporary) for path in folder.rglob("*") if path.is_file()]
    copies = [path for path in files if secret.encode() in path.read_bytes()]
    (folder,) = tmp_path.glob("nemo/experiments/*/*")
    assert copies
    assert all(path.is_relative_to(folder) for path in copies)
    assert not [path for path in (folder, *copies) if path.stat().st_mode & 0o077]


@pytest.mark.long
def test_after_the_launcher_is_killed_the_next_one_names_the_job(tmp_path, place):
    arguments = [TINY, "output_dir=run", "steps=100000"]
    launcher = Launcher(arguments, place)
    launcher.wait_for("rl [")
    (job,) = psutil.Process(launcher.process.pid).children()
    try:
        launcher.end_with(signal.SIGKILL)
        second = run([*LAUNCH, *arguments], check=False, **place)
    finally:
        job.terminate()
    assert re.search(rf"another job is using .*: process {job.pid} on {socket.gethostname()}", second.stdout)
    wait_until(lambda: has_ended(job.pid))
    assert last_step_is_saved(tmp_path / "run")

    # A launcher, unlike the job that it starts, knows that the run's own recipe is now an input.
    (file := tmp_path / "run/recipe.yaml").write_text(text := f"# my notes\n{file.read_text()}")
    run([*LAUNCH, str(file), f"steps={records(tmp_path / 'run')[-1]['step'] + 1}"], **place)
    assert file.read_text() == text


@pytest.mark.long
def test_a_dry_run_of_the_flagship_prints_its_scripts_and_writes_nothing(tmp_path, place):
    (tmp_path / "mine.yaml").write_text(f"extends: [recipes/qwen3_moe_nvfp4_rl.yaml, {ROOT}/launch/sites/example.yaml]")
    offline = ["launch.env.HF_HUB_OFFLINE=1", f"launch.env.HF_HOME={tmp_path}/hub"]
    script = run([*LAUNCH, "mine.yaml", "--dry-run", "launch.slurm.time=0:30:00", *offline], **place).stdout
    assert "#SBATCH --time=0:30:00\n" in script
    assert "--container-image /shared/images/nvfp4-rl.sqsh" in script
    assert "--nnodes 2 --nproc-per-node 8" in script
    assert "\nparallel:\n  expert: 8\n" in script
    assert "Not checked: the inputs on the hub" in script
    assert not (tmp_path / "runs").exists()
