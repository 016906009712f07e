"""Rewards in real processes."""

import os
from textwrap import dedent

import pytest

from nvfp4_rl import Problem
from nvfp4_rl.config.data import Data
from nvfp4_rl.envs.conventions import Response, RewardContext
from nvfp4_rl.envs.scoring import Scoring
from nvfp4_rl.envs.workers import fork_server
from nvfp4_rl.envs.workers.calls import Begin, Failure, Score
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.errors import UserError
from tests import forked
from tests.processes import HANG_SECONDS, ROOT, TINY, has_ended, wait_until

IMPORTS = "import os, signal, subprocess, sys, threading, time\nfrom pathlib import Path\n"


def scores(scoring, responses, answer=None, concurrency=8, timeout=HANG_SECONDS, calls_per_worker=64):
    """Return each response's reward, or the cause of its failure."""
    workers = Workers([scoring], concurrency, timeout, calls_per_worker)
    answers = {}
    try:
        for number, text in enumerate(responses):
            call = Score(
                scoring, Problem("Q", answer), [Response(text, text, [])], RewardContext("", 0, 1), str(number)
            )
            workers.submit(number, call)
        while len(answers) < len(responses):
            answers.update(workers.answers(0.01))
    finally:
        workers.close()
    ordered = (answers[number] for number in range(len(responses)))
    return [each.cause if isinstance(each, Failure) else each[0].rewards["policy"] for each in ordered]


@pytest.fixture
def reward(tmp_path):
    def reward(source):
        (tmp_path / "mine.py").write_text(IMPORTS + dedent(source))
        return Scoring(((f"{tmp_path}/mine.py:f", 1.0),))

    return reward


@pytest.mark.parametrize("meanwhile", ["time.sleep(0.05)", "pass"], ids=["waiting", "computing"])
def test_as_many_slow_calls_run_at_once_as_are_allowed(reward, tmp_path, meanwhile):
    meeting = reward(f"""
    def f(response, answer):
        Path(answer, "arrived " + response).touch()
        while len(list(Path(answer).glob("arrived *"))) < 8:
            {meanwhile}
        return os.getpid()
    """)
    assert len(set(scores(meeting, list("abcdefghijklmnop"), str(tmp_path)))) == 8


def test_a_reward_may_use_alarms_and_need_not_be_thread_safe(reward):
    shy = reward("""
    current = None
    def ring(*_): raise TimeoutError
    def f(response, answer):
        global current
        current = response
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            time.sleep(3600)
        except TimeoutError:
            return int(current)
    """)
    assert scores(shy, [str(number) for number in range(12)]) == list(range(12))


def test_a_reward_that_starts_a_thread_on_import_still_has_it(reward):
    pooled = reward("""
    from concurrent.futures import ThreadPoolExecutor
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    def f(response, answer): return pool.submit(int, response).result()
    """)
    assert scores(pooled, ["1", "2"]) == [1, 2]


def test_a_reward_that_computes_with_torch_on_import_can_do_so_in_a_worker(reward):
    warmed_up = reward("""
    import torch
    torch.set_num_threads(2)
    def f(response, answer): return torch.ones(1 << 20).sum()
    f("", "")
    """)
    assert scores(warmed_up, [""], timeout=60) == [1 << 20]


def test_each_kind_of_failure_is_its_own_calls_alone(reward):
    faulty = reward("def f(response, answer): return eval(response)")
    calls = ["1", "1 / 0", "sys.exit(0)", "os._exit(0)", "2", "os.kill(os.getpid(), signal.SIGKILL)", "3"]
    one, raised, exited, vanished, two, killed, three = scores(faulty, calls, concurrency=1)
    assert (one, two, three) == (1, 2, 3)
    assert raised.endswith("ZeroDivisionError: division by zero")
    assert "mine.py" in raised.splitlines()[1]
    assert exited.endswith("SystemExit: 0")
    assert (vanished, killed) == ("its process exited with status 0.", "its process was killed by SIGKILL.")


@pytest.mark.long
def test_a_time_out_ends_the_call_and_all_that_it_started(reward, tmp_path):
    stubborn = reward("""
    def f(response, answer):
        if response == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            child = subprocess.Popen(["sleep", "3600"])
            Path(answer).write_text(str(child.pid))
            child.wait()
        return 1
    """)
    found = scores(stubborn, ["hang", "fine"], str(tmp_path / "pid"), concurrency=1, timeout=5)
    assert found == ["it did not return within data.timeout, 5 s.", 1]
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_no_worker_outlives_its_sampler(reward):
    [pid] = scores(reward("def f(response, answer): return os.getpid()"), [""])
    assert pid != os.getpid()
    assert has_ended(int(pid))


def test_the_math_reward_works_in_a_worker():
    assert scores(Scoring((("math", 1.0),)), [r"\boxed{\sqrt{8}}", r"\boxed{3}"], r"2\sqrt{2}", concurrency=1) == [1, 0]


@pytest.mark.long
def test_the_example_runs_programs_on_their_tests():
    scoring = Scoring(((f"{ROOT}/examples/code_tests.py:compute_score", 1.0),), kwargs={"seconds": 5})
    programs = [
        "print(2 * int(input()))",
        "print(4)",
        "import time; time.sleep(3600)",
        "print(2 * int(input())); 1 / 0",
    ]
    responses = [f"Like this:\n```python\n{program}\n```" for program in programs] + ["I cannot."]
    assert scores(scoring, responses, '{"inputs": ["2", "5"], "outputs": ["4", "10"]}') == [1, 0, 0, 0, 0]


def test_a_file_that_is_opened_on_import_has_a_position_for_each_worker(reward, tmp_path):
    (tmp_path / "digits").write_text("0123456789")
    seeking = reward("""
    file = open(Path(__file__).with_name("digits"), "rb", buffering=0)
    def f(response, answer):
        file.seek(int(response))
        time.sleep(0.2)
        return int(file.read(1))
    """)
    assert scores(seeking, list("0123456789"), concurrency=3) == list(range(10))


def test_a_call_draws_the_same_numbers_in_any_worker(reward):
    drawing = reward("import random\ndef f(response, answer): return random.random()")
    assert len({*scores(drawing, ["a"] * 3, concurrency=1), *scores(drawing, ["a"] * 3)}) == 3


def test_workers_share_their_samplers_math_graders(reward):
    grading = reward("""
    import psutil
    from nvfp4_rl import math_reward
    def f(response, answer): return math_reward(response, answer) + len(psutil.Process().children())
    """)
    assert scores(grading, [r"\boxed{\sqrt{8}}"], r"2\sqrt{2}") == [1]


def test_an_alarm_during_a_comparison_does_not_shift_later_answers(reward):
    impatient = reward("""
    from nvfp4_rl import math_reward
    def ring(*_): raise TimeoutError
    def f(response, answer):
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.5 if "9^" in response else 0)
        try:
            return math_reward(response, answer)
        except TimeoutError:
            return -1
    """)
    responses = [r"\boxed{9^{9^{9^9}}}", r"\boxed{\sqrt{4}}", r"\boxed{\sqrt{9}}"]
    assert scores(impatient, responses, "2", concurrency=1) == [-1, 1, 0]


def test_closing_ends_open_episodes_while_workers_still_start(tmp_path):
    (tmp_path / "mine.py").write_text(
        IMPORTS
        + dedent("""
    import asyncio
    async def play(problem, episode):
        Path(problem.prompt, f"pid {os.getpid()}").touch()
        try:
            await episode.reply("hi")
        finally:
            await asyncio.sleep(0.01)
            Path(problem.prompt, "closed").touch()
    """)
    )
    scoring = Scoring(environment=f"{tmp_path}/mine.py:play")
    workers = Workers([scoring], 32, HANG_SECONDS)
    for number in range(32):
        workers.submit(number, Begin(number, scoring, Problem(str(tmp_path)), ""))
    wait_until(lambda: workers.answers(0.01))
    workers.close()
    assert (tmp_path / "closed").exists()
    assert all(has_ended(int(file.name[4:])) for file in tmp_path.glob("pid *"))


@pytest.mark.parametrize("fork", ["os.fork()", "os.fork() or sys.exit(0)", "os.fork() or 1 / 0"])
def test_a_forked_child_answers_no_call(reward, fork):
    forking = reward(f"""
    os.fork()
    def f(response, answer):
        {fork}
        return int(response)
    """)
    assert scores(forking, list(map(str, range(40))), concurrency=2) == list(range(40))


def test_a_forked_child_exits_with_its_own_status(reward):
    forking = reward(
        "def f(response, answer): return os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(7), 0)[1])"
    )
    assert scores(forking, ["a"]) == [7]


def test_a_workers_death_is_noticed_while_its_child_lives(reward):
    dying = reward(f"def f(response, answer): os._exit(3) if os.fork() else time.sleep({HANG_SECONDS})")
    assert scores(dying, ["a"], timeout=HANG_SECONDS / 2) == ["its process exited with status 3."]


def test_an_import_that_hangs_is_named_and_ended(reward, tmp_path, monkeypatch):
    monkeypatch.setattr(fork_server, "_IMPORT_SECONDS", 0)
    with pytest.raises(UserError, match=r"importing .*mine\.py:f did not finish within data\.timeout, 0\.5 s"):
        scores(reward(f"time.sleep({HANG_SECONDS})"), ["a"], timeout=0.5)


def test_an_import_that_hangs_ends_with_the_job(reward, tmp_path):
    [(name, _)] = reward(f"Path('{tmp_path}/pid').write_text(str(os.getpid())); time.sleep({HANG_SECONDS})").rewards
    job = forked.Command("train", TINY, f"output_dir={tmp_path}/run", f"data.reward={name}")
    wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    importing = int((tmp_path / "pid").read_text())
    job.process.terminate()
    wait_until(lambda: has_ended(importing))
    assert job.finish(check=False).returncode != 0


def test_async_calls_wait_together_in_one_worker_with_random_numbers_of_their_own(reward):
    meeting = reward("""
    import asyncio, random, numpy.random
    arrived = []
    async def draw():
        await asyncio.sleep(random.SystemRandom().random() / 100)
        return random.random() + numpy.random.rand()
    async def f(response, answer):
        arrived.append(response)
        first = random.random()
        while len(arrived) < answer:
            await asyncio.sleep(0.001)
        return first + await asyncio.create_task(draw())
    """)
    together = scores(meeting, ["a"] * 40, answer=40, concurrency=1)
    assert together == scores(meeting, ["a"] * 40, answer=0, concurrency=1, calls_per_worker=1)
    assert len(set(together)) == 40


def test_no_more_async_calls_overlap_than_are_allowed(reward):
    counting = reward("""
    import asyncio
    inside = set()
    async def f(response, answer):
        inside.add(response)
        await asyncio.sleep(0.02)
        count = len(inside)
        inside.remove(response)
        return count
    """)
    assert max(scores(counting, list("abcdef"), concurrency=1, calls_per_worker=2)) <= 2
    assert [Data(path="-", concurrency=each).calls_at_once for each in (1, 2)] == [1, 1024]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param(
            "await asyncio.sleep(3600)", "it did not return within data.timeout, 5 s.", marks=pytest.mark.long
        ),
        pytest.param("time.sleep(3600)", "it did not return within data.timeout, 5 s.", marks=pytest.mark.long),
        ("os._exit(3)", "its process exited with status 3."),
        ("await asyncio.to_thread(os._exit, 5)", "its process exited with status 5."),
        ("await asyncio.gather(leave())", "SystemExit: 4"),
    ],
)
def test_an_async_calls_failure_is_its_own_alone_and_ends_what_it_started(reward, tmp_path, fault, cause):
    faulty = reward(f"""
    import asyncio
    async def leave(): sys.exit(4)
    async def f(response, answer):
        if response == "faulty":
            Path(answer).write_text(str(subprocess.Popen(["sleep", "3600"]).pid))
            await asyncio.sleep(0.1)
            {fault}
        await asyncio.sleep(0.3)
        return int(response)
    """)
    timeout = 5 if "timeout" in cause else HANG_SECONDS
    one, failed, two = scores(faulty, ["1", "faulty", "2"], str(tmp_path / "pid"), concurrency=1, timeout=timeout)
    assert (one, two) == (1, 2)
    assert failed.endswith(cause)
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))


@pytest.mark.long
def test_the_time_for_which_others_block_a_worker_does_not_count(reward):
    blocking = reward("""
    import asyncio
    async def f(response, answer):
        await asyncio.sleep(0.05)
        time.sleep(0.3)
        return 1
    """)
    assert scores(blocking, ["a"] * 30, concurrency=1, timeout=5) == [1] * 30


def test_async_calls_keep_their_own_working_folders_and_reach_loopback_without_a_proxy(reward, monkeypatch):
    monkeypatch.setenv("no_proxy", "example.org")
    moving = reward("""
    import asyncio, tempfile
    assert os.environ["no_proxy"] == "example.org,127.0.0.1"
    async def f(response, answer):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            Path("solution").write_text(response)
            await asyncio.sleep(0.1)
            return int(Path("solution").read_text())
    """)
    assert scores(moving, list("012345"), concurrency=1) == list(range(6))
