"""Jobs on a real Slurm: `make test-slurm` starts a throwaway one. The shortest time limit is a minute."""

import json
import re
import signal
import subprocess

import pytest

from tests import faults
from tests.launch.launcher import LAUNCH, Launcher
from tests.processes import ROOT, TINY, records, run, wait_until

pytestmark = pytest.mark.slurm
SITE = [TINY, "output_dir=run", "launch.executor=slurm", "launch.slurm.account=test"]
TWO_RANKS = ["launch.processes=2", "parallel.expert=auto"]
SLOW_SAVES = """
import sys, time
sys.addaudithook(lambda event, given: event == "os.rename" and str(given[0]).endswith(".partial") and time.sleep(15))
"""


def queue():
    return subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()


def saved_step(folder):
    return json.loads(max(folder.glob("checkpoints/step_????????/state.json")).read_text())["step"]


@pytest.fixture(autouse=True)
def empty_queue():
    yield
    for job in queue():
        subprocess.run(["scancel", job], check=True)
    wait_until(lambda: not queue())


def test_a_job_passes_two_time_limits_and_ends(tmp_path, place):
    limits = ["launch.slurm.time=2", "launch.slurm.save_seconds=30"]
    slow = ["data.environment=tests.faults:slow_until_the_third_attempt", "steps=100", "checkpoint.every=0"]
    output = run([*LAUNCH, *SITE, *TWO_RANKS, *limits, *slow], **place).stdout
    assert output.count("Requeuing: the run is not done") == output.count("Resuming from") >= 2
    assert "Traceback" not in output
    assert [(row["step"], row["logprob_gap_max"]) for row in records(tmp_path / "run")] == [
        (step, 0) for step in range(1, 101)
    ]
    assert "Held-out accuracy:" in next(tmp_path.glob("run/logs/job-*.log")).read_text()


def test_a_broken_reward_saves_fails_and_is_not_requeued(tmp_path, place):
    settings = faults.failing_in_step_3(tmp_path / "run", "raise", rank=1)
    result = run([*LAUNCH, *SITE, *TWO_RANKS, *settings], check=False, **place)
    assert (result.returncode, saved_step(tmp_path / "run"), queue()) == (1, 2, [])
    assert "the judge is down" in result.stdout
    assert re.findall(r"attempt (\d+), on", result.stdout) == ["1"]


def test_a_job_that_hangs_past_its_time_limit_is_requeued(tmp_path, place):
    settings = [
        "launch.slurm.time=2",
        "launch.slurm.save_seconds=5",
        "data.environment=tests.faults:hanging_in_the_first_attempt",
    ]
    output = run([*LAUNCH, *SITE, *settings], **place).stdout
    assert "The time limit came before the job had ended" in output
    assert saved_step(tmp_path / "run") == 4


def test_ctrl_c_waits_for_the_save(tmp_path, place):
    launcher = Launcher([*SITE, *TWO_RANKS, "steps=100000", "checkpoint.every=0"], place)
    launcher.wait_for("rl [")
    assert launcher.end_with(signal.SIGINT) == 130
    assert saved_step(tmp_path / "run") == records(tmp_path / "run")[-1]["step"]
    assert (queue(), "Requeuing" in launcher.output) == ([], False)


def test_after_a_plain_scancel_the_job_saves_and_is_not_requeued(tmp_path, place):
    (tmp_path / "sitecustomize.py").write_text(SLOW_SAVES)
    settings = ["steps=100000", "checkpoint.every=0", f"launch.env.PYTHONPATH={tmp_path}:{ROOT}"]
    launcher = Launcher([*SITE, *TWO_RANKS, *settings], place)
    launcher.wait_for("rl [")
    subprocess.run(["scancel", *queue()], check=True)
    assert launcher.process.wait() == 1
    assert saved_step(tmp_path / "run") == records(tmp_path / "run")[-1]["step"], launcher.output
    assert (queue(), "Requeuing" in launcher.output) == ([], False)


def test_the_job_outlives_its_launcher_and_keeps_a_second_one_out(tmp_path, place):
    launcher = Launcher([*SITE, "steps=100000"], place)
    launcher.wait_for("rl [")
    launcher.end_with(signal.SIGTERM)
    (job,), steps = queue(), len(records(tmp_path / "run"))
    second = run([*LAUNCH, *SITE, "steps=100000"], check=False, **place)
    assert re.search(rf"another job is using .*: process \d+ on localhost, in Slurm job {job}", second.stdout)
    wait_until(lambda: len(records(tmp_path / "run")) > steps + 5)
    assert queue() == [job]


def test_a_queued_job_keeps_a_second_one_out_and_ctrl_c_cancels_it(place):
    launcher = Launcher([*SITE, "launch.slurm.sbatch.hold=true"], place)
    launcher.wait_for("Submitted Slurm job")
    second = run([*LAUNCH, *SITE], check=False, **place)
    assert f"Slurm job {queue()[0]} is running or queued" in second.stdout
    assert launcher.end_with(signal.SIGINT) == 130
    assert queue() == []


def test_what_slurm_refuses_is_explained(place):
    result = run([*LAUNCH, *SITE, "launch.slurm.partition=nowhere"], check=False, **place)
    assert (result.returncode, "Traceback" in result.stdout) == (2, False)
    assert "Slurm refused the job: sbatch: error: invalid partition" in result.stdout
