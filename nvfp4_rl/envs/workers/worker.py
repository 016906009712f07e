"""A worker's life. All of the user's code runs in its main thread, so signals and thread-shy code work.

Plain functions run one at a time, while no event loop does. What they return to be awaited goes into one loop, which
runs whenever there is no such function to call.
"""

import asyncio
import inspect
import os
import pickle
import threading
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any

from nvfp4_rl.envs.conventions import Steps
from nvfp4_rl.envs.environments import Play, Turn
from nvfp4_rl.envs.math.equivalence import graders
from nvfp4_rl.envs.scoring import Environment, Rewards, load_scoring
from nvfp4_rl.envs.workers.calls import Answer, Begin, Failure, Resume, Score
from nvfp4_rl.envs.workers.forks import ending_children
from nvfp4_rl.envs.workers.sharing import Activity, Share, SharedLoop
from nvfp4_rl.errors import UserError

loaded = cache(load_scoring)


@dataclass(eq=False)
class _Job:
    number: int
    share: Share
    steps: Steps[Answer] = field(init=False)  # of the call that is under way
    awaited: asyncio.Task[Any] | None = None
    play: Play | None = None


class Worker:
    def __init__(self, calls: Connection, comparisons: Connection, activity: Activity) -> None:
        self._calls = calls
        self._activity = activity
        self._jobs: dict[int, _Job] = {}
        self._ready: deque[tuple[_Job, asyncio.Task[Any]]] = deque()  # what they awaited is done
        self._has_loop = False
        self._folder = str(Path.cwd())
        graders.delegate = _SamplersGraders(comparisons).compare

    def serve(self) -> None:
        """Answer calls until the sampler closes the connection."""
        with ending_children(), suppress(EOFError, ConnectionError):  # a background task may fork
            while True:
                if self._has_loop:
                    self._loop.run_forever()
                while self._ready:
                    job, task = self._ready.popleft()
                    if job.number in self._jobs:
                        self._proceed(job, task.result)
                if not self._has_loop or self._calls.poll():
                    self._take(*self._calls.recv())
        for job in list(self._jobs.values()):
            self._drop(job)
        if self._has_loop:
            self._loop.remove_reader(self._calls.fileno())
            self._loop.run_until_complete(_all_cancelled())

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """The event loop of all calls, since clients keep their connections in it."""
        loop = SharedLoop()
        asyncio.set_event_loop(loop)
        loop.add_reader(self._calls.fileno(), loop.stop)
        self._has_loop = True
        return loop

    def _take(self, number: int, call: Score | Begin | Resume | None) -> None:
        """Without a call, the job is given up."""
        if isinstance(call, Score | Begin):
            self._jobs[number] = _Job(number, Share(number, self._activity, self._folder))
        if (job := self._jobs.get(number)) is None:  # it ended before the sampler gave it up
            return
        if call is None:
            self._drop(job)
            return
        job.share.seed(f"begin {call.seed}" if isinstance(call, Begin) else call.seed)
        job.steps = _steps(job, call)
        self._proceed(job, lambda: None)

    def _proceed(self, job: _Job, result: Callable[[], Any]) -> None:
        """Run a call on from the `result` of its last step, until it has to await something or has its answer."""
        try:
            if (answer := self._answer_or_await(job, result())) is None:
                return
            pickled = pickle.dumps(answer)
        except BaseException as error:  # even `sys.exit(0)` is a failure
            answer = Failure(str(error) if isinstance(error, UserError) else _users_traceback(error))
            pickled = pickle.dumps(answer)
        if not isinstance(answer, Turn):
            self._drop(job)
        self._calls.send((job.number, pickled))

    def _answer_or_await(self, job: _Job, value: Any) -> Answer | None:
        while not inspect.isawaitable(value):
            with job.share.running():
                try:
                    value = job.steps.send(value)
                except StopIteration as end:
                    return end.value
        job.awaited = self._loop.create_task(_result_of(value), context=job.share.context)
        job.awaited.add_done_callback(partial(self._wake, job))
        return None

    def _wake(self, job: _Job, task: asyncio.Task[Any]) -> None:
        if job.number in self._jobs:
            self._ready.append((job, task))
            self._loop.stop()

    def _drop(self, job: _Job) -> None:
        del self._jobs[job.number]
        if job.awaited:
            job.awaited.cancel()
        if job.play:
            with suppress(BaseException), job.share.running():  # nobody waits for its answer any more
                job.play.close()


def _steps(job: _Job, call: Score | Begin | Resume) -> Steps[Answer]:
    if isinstance(call, Score):
        rewards = loaded(call.scoring)
        assert isinstance(rewards, Rewards)
        return (yield from rewards.score(call.problem, call.responses, call.context))
    if isinstance(call, Begin):
        environment = loaded(call.scoring)
        assert isinstance(environment, Environment)
        job.play = environment.begin(call.problem, Random(call.seed), call.access)
    assert job.play
    return (yield job.play.advance(call.reply if isinstance(call, Resume) else None))


async def _result_of(awaitable: Awaitable[Any]) -> Any:
    with ending_children():
        return await awaitable


async def _all_cancelled() -> None:
    """Let the `finally` blocks of the tasks that were cancelled run."""
    await asyncio.gather(*(task for task in asyncio.all_tasks() if task.cancelling()), return_exceptions=True)


class _SamplersGraders:
    """The sampler's math graders, as a worker sees them. A grader for each worker would take minutes to start."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pid = os.getpid()
        self._asking = threading.Lock()
        self._awaits_verdict = False

    def compare(self, label: str, value: str) -> bool | None:
        """Return the verdict, or None in a fork of this process."""
        if os.getpid() != self._pid:
            return None
        with self._asking:
            if self._awaits_verdict:  # of a comparison that the user's alarm cut short
                self._connection.recv()
            self._connection.send((label, value))
            self._awaits_verdict = True
            verdict = self._connection.recv()
            self._awaits_verdict = False
            return verdict


def _users_traceback(error: BaseException) -> str:
    """Format an error without the frames that lead to the user's code."""
    ours = (str(Path(__file__).parent.parent), str(Path(asyncio.__file__).parent))
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
