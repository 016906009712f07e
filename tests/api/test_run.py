"""`nvfp4_rl.run`, from scripts and notebooks."""

import re
import signal
import subprocess
import threading

import psutil
import pytest

import nvfp4_rl
from tests import forked
from tests.processes import ENVIRONMENT, TINY, has_ended, python_command, records, run, wait_until, without_times

SCRIPT = """
import signal, sys, nvfp4_rl
from neighbour import SCORE

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

def constant(response, answer):
    return SCORE

result = nvfp4_rl.run(*sys.argv[1:], problems=lambda: [{"prompt": f"{n}=", "answer": n} for n in range(40)])
print("rewards", [step["reward"] for step in result.metrics], result.checkpoint.name)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("SCORE = 0.25")
    (tmp_path / "script.py").write_text(SCRIPT)
    return [tmp_path / "script.py", TINY, f"output_dir={tmp_path}/run", "data.concurrency=2"]


@pytest.mark.long
def test_it_does_what_the_command_does_again_after_a_failure(tmp_path, capsys):
    with pytest.raises(nvfp4_rl.UserError, match="ZeroDivisionError"):
        nvfp4_rl.run(TINY, f"output_dir={tmp_path}/api", reward=lambda response, answer: 1 / 0)
    result = nvfp4_rl.run(TINY, f"output_dir={tmp_path}/api")
    assert "Held-out accuracy at step 4" in capsys.readouterr().err
    forked.train(tmp_path / "command")
    assert without_times(result.metrics) == without_times(records(tmp_path / "command"))
    assert result.evaluations == records(tmp_path / "command", "eval")


@pytest.mark.long
@pytest.mark.parametrize(("name", "processes"), [("__main__", 1), ("{}", 2)])
def test_a_script_without_a_guard_lends_its_functions(script, name, processes):
    settings = [f"data.reward={name.format(script[0])}:constant", "steps=2", f"launch.processes={processes}"]
    assert "rewards [0.25, 0.25] step_00000002" in run(python_command(*script, *settings)).stdout


@pytest.mark.long
def test_under_torchrun_each_process_runs_its_own_rank(script):
    assert (
        run(python_command(*script, "data.reward=__main__:constant", "steps=1", ranks=2)).stdout.count("2 x cpu") == 1
    )


@pytest.mark.long
def test_a_resume_notices_a_change_in_what_a_scripts_reward_uses(script, tmp_path):
    def notices(steps):
        return "rewards have changed" in run(python_command(*script, "data.reward=__main__:constant", steps)).stdout

    assert [notices("steps=1"), notices("steps=2")] == [False, False]
    (tmp_path / "neighbour.py").write_text("SCORE = 0.5")
    assert notices("steps=3")


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_job_saves_and_ends_with_its_caller(script, tmp_path, ending):
    command = python_command(*script, "steps=100000", "checkpoint.every=0")
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as caller:
        try:
            wait_until(lambda: (tmp_path / "run/metrics.jsonl").exists() and records(tmp_path / "run"))
            [rank] = psutil.Process(caller.pid).children()
        finally:
            caller.send_signal(ending)
    wait_until(lambda: has_ended(rank.pid))
    assert (tmp_path / f"run/checkpoints/step_{records(tmp_path / 'run')[-1]['step']:08}").is_dir()


def test_a_file_that_starts_a_job_when_the_job_imports_it_is_refused(tmp_path):
    (tmp_path / "task.py").write_text(f"import nvfp4_rl\nnvfp4_rl.run({TINY!r})")
    with pytest.raises(nvfp4_rl.UserError, match="under `if __name__"):
        nvfp4_rl.run(TINY, f"output_dir={tmp_path}/run", f"data.reward={tmp_path}/task.py:reward")


@pytest.mark.parametrize(
    ("settings", "functions", "cause"),
    [
        (["stepz=1"], {}, "Did you mean 'steps'"),
        ([{"steps": 1}], {}, "a setting is a text such as 'steps=10'"),
        ([], {"steps": 1}, "Give a setting as a text: 'steps=1'"),
        ([], {"rewards": len}, "Did you mean 'reward'"),
        ([], {"reward": "math"}, "`reward` takes a function"),
        ([], {"reward": threading.Lock().locked}, "data.reward: it runs in other processes, and cannot be copied"),
        (["data.reward=__main__:absent"], {}, "the calling script has not defined a function 'absent'"),
        (["launch.nodes=2"], {}, "launch.nodes: a program starts ranks only on its own machine"),
    ],
)
def test_a_mistake_is_named_before_any_process_starts(monkeypatch, settings, functions, cause):
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(nvfp4_rl.UserError, match=re.escape(cause)):
        nvfp4_rl.run(TINY, *settings, **functions)
