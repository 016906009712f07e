"""The math grader's processes: time limits, threads, clean exits and no execution."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from nvfp4_rl import math_reward
from nvfp4_rl.envs.math import equivalence
from tests.processes import HANG_SECONDS, has_ended, wait_until

TOWER = "9^{9^{9^9}}"


@pytest.fixture
def pool():
    pool = equivalence.GraderPool()
    yield pool
    pool.stop()


def run_script(tmp_path, source, **options):
    script = tmp_path / "script.py"
    script.write_text(source)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True, **options)


def test_a_tower_of_powers_is_wrong_and_other_threads_still_get_their_rewards(caplog):
    responses = [rf"\boxed{{{TOWER}}}", r"\boxed{\frac{68}{2}}", r"\boxed{\frac{69}{2}}", r"\boxed{\sqrt{1156}}"]
    with ThreadPoolExecutor(2) as threads:
        rewards = list(threads.map(math_reward, responses, ["34"] * 4, timeout=HANG_SECONDS))
    assert rewards == [0.0, 1.0, 0.0, 1.0]
    assert "counts as wrong" in caplog.text


def test_an_idle_grader_ends_with_its_input_and_is_replaced(pool):
    assert pool.are_equal("2", "4/2")
    (grader,) = pool.running
    grader.requests.close()  # As when the parent is killed.
    assert grader.process.wait(timeout=HANG_SECONDS) == 0
    assert pool.are_equal("2", "6/3")


def test_a_broken_installation_is_an_error_not_a_zero(pool, tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="could not start"):
        pool.are_equal("2", "4/2")


@pytest.mark.parametrize("ending", ["exit", "killed while busy"])
def test_an_unguarded_script_leaves_no_process_behind(tmp_path, ending):
    source = f"""
import sys
from nvfp4_rl import math_reward
from nvfp4_rl.envs.math import equivalence
equivalence.CPU_SECONDS = 1
print(math_reward("Answer: 4/2", "2"), flush=True)
if {ending == "killed while busy"}:
    math_reward("Answer: {TOWER}", "2")
sys.stdin.read()
"""
    with run_script(tmp_path, source, stdin=subprocess.PIPE) as script:
        assert script.stdout.readline() == "1.0\n"
        (grader,) = psutil.Process(script.pid).children()
        if ending != "exit":
            time.sleep(0.2)
            script.send_signal(signal.SIGKILL)
    wait_until(lambda: has_ended(grader.pid))


def test_a_forked_child_starts_its_own_grader(tmp_path):
    source = """
import os, sys, psutil
from nvfp4_rl import math_reward
math_reward("Answer: 4/2", "2")
if child := os.fork():
    os.waitpid(child, 0)
print(math_reward("Answer: 6/2", "3"), len(psutil.Process().children()))
"""
    with run_script(tmp_path, source) as script:
        assert script.stdout.read() == "1.0 1\n1.0 1\n"


@pytest.mark.parametrize(
    "form", ["Answer: {}", r"\boxed{{\text{{{}}}}}", r"\boxed{{\begin{{pmatrix}}{}\end{{pmatrix}}}}", r"\gcd({}, 2)"]
)
def test_code_in_a_response_is_not_run(tmp_path, form):
    code = f"__import__('os').mkdir('{tmp_path / 'made'}')"
    assert math_reward(form.format(code), "x + 1") == 0.0
    assert not equivalence.are_equal("x + 1", form.format(code))
    assert not any(tmp_path.iterdir())


def test_sympy_in_the_grader_reads_numerals_but_not_code(tmp_path):
    source = """
import sympy
from nvfp4_rl.envs.math.sympy_grader import forbid_evaluating_text
sympy.sympify("print(1)")
forbid_evaluating_text()
print(sympy.sympify("5/2"))
sympy.sympify("print(3)")
"""
    with run_script(tmp_path, source, stderr=subprocess.PIPE) as script:
        output, errors = script.communicate()
    assert output == "1\n5/2\n"
    assert "is not a numeral" in errors
