"""The jobs of one worker: handing it their calls, minding their time, and who is to blame when it has to end."""

import asyncio
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.workers.calls import Answer, Call, Failure, Lost
from nvfp4_rl.envs.workers.process import Process
from nvfp4_rl.envs.workers.sharing import NO_JOB
from nvfp4_rl.envs.workers.stopwatch import Stopwatch

_BLOCKING_SECONDS = 1

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """An episode, or one call of a reward."""

    number: int
    tag: Any
    call: Call  # its latest
    is_async: bool
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    is_suspect: bool = False
    slot: "Slot | None" = None


class Slot:
    def __init__(self, most_calls: int, timeout: float, answer: Callable[[Job, Answer], None]) -> None:
        self.jobs: dict[int, Job] = {}
        self.under_way: dict[Job, float] = {}  # since when
        self.process: Process | None = None
        self.is_draining = False  # it gets no new jobs, and is killed when its own have ended
        self._most_calls = most_calls
        self._timeout = timeout
        self._too_slow = Failure(f"it did not return within data.timeout, {timeout:g} s.")
        self._answer = answer
        self._queued: deque[Job] = deque()

    @property
    def takes_jobs(self) -> bool:
        return not self.is_draining and not any(job.is_suspect for job in self.jobs.values())

    @property
    def has_room(self) -> bool:
        """Whether a new call would begin at once."""
        waiting = self.under_way
        return bool(self.process) and len(waiting) < self._most_calls and all(job.is_async for job in waiting)

    def call(self, job: Job) -> None:
        job.slot = self
        self.jobs[job.number] = job
        self._queued.append(job)
        self._send_queued()

    def abandon(self, job: Job) -> None:
        if self._forget(job) and self.process:
            self.process.calls.send((job.number, None))
            self._send_queued()

    async def attend(self, process: Process) -> dict[Job, Failure | Lost]:
        """Serve until the process has to end, and kill it. Return what became of the jobs that it still had."""
        self.process = process
        self._send_queued()
        work = self._receive(process), self._watch(process), process.compare_for_it()
        tasks = _, watching, comparing = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            self.is_draining = True
            for task in tasks:
                task.cancel()
            how = await process.kill()
        finally:
            for task in tasks:
                task.cancel()
            process.close()
        if watching in done:
            return {job: self._too_slow if job.number == watching.result() else Lost() for job in self.jobs.values()}
        graders_error = comparing.exception() if comparing in done else None
        return self._after_a_crash(Failure(str(graders_error or f"its process {how}.")), process.activity.read()[0])

    def _after_a_crash(self, failure: Failure, running: int) -> dict[Job, Failure | Lost]:
        """Among async calls, any one's thread may have done it. Then each runs again alone, to find out."""
        job = self.jobs.get(running)
        suspects = [job] if job and (not job.is_async or self._most_calls == 1) else list(self.jobs.values())
        verdict = failure if len(suspects) == 1 else Lost(is_suspect=True)
        return {each: verdict if each in suspects else Lost() for each in self.jobs.values()}

    def _send_queued(self) -> None:
        while self.process and self._queued and len(self.under_way) < self._most_calls:
            job = self._queued.popleft()
            if job.number in self.jobs:
                job.stopwatch.reset()
                self.under_way[job] = time.monotonic()
                self.process.calls.send((job.number, job.call))

    def _forget(self, job: Job) -> bool:
        self.under_way.pop(job, None)
        return self.jobs.pop(job.number, None) is not None

    async def _receive(self, process: Process) -> None:
        with suppress(EOFError, ConnectionError):
            while self.jobs or not self.is_draining:
                number, pickled = await process.calls.receive()
                if job := self.jobs.get(number):
                    self._take(job, pickled)

    def _take(self, job: Job, pickled: bytes) -> None:
        try:
            answer = pickle.loads(pickled)
        except (ImportError, AttributeError) as error:
            answer = Failure(f"a turn holds an object of the environment's own, and not plain data: {error}")
            self.abandon(job)
        if isinstance(answer, Turn):
            del self.under_way[job]
        else:
            self._forget(job)
        self._send_queued()
        self._answer(job, answer)

    async def _watch(self, process: Process) -> int:
        """Look now and then at what runs. A call's time does not count while another job keeps it from running.

        Return the job that the process must be killed for.
        """
        tick = min(self._timeout / 20, 1.0)
        seen, stuck = process.activity.read(), 0.0
        while self.jobs or not self.is_draining:
            await asyncio.sleep(tick)
            if process.is_comparing:
                continue
            earlier, seen = seen, process.activity.read()
            running = seen[0]
            stuck = stuck + tick if seen == earlier and running != NO_JOB else 0.0
            if stuck >= _BLOCKING_SECONDS and len(self.under_way) > 1 and all(job.is_async for job in self.under_way):
                _warn_of_blocking()
            if stuck > self._timeout and self.jobs.get(running) not in self.under_way:  # a task in the background
                return running
            is_blocked = stuck >= min(_BLOCKING_SECONDS, self._timeout / 2)
            for job in [each for each in self.under_way if running in (NO_JOB, each.number)]:
                job.stopwatch.add(tick)
                if job.stopwatch.seconds > self._timeout:
                    if is_blocked or len(self.jobs) == 1 or self._most_calls == 1:
                        return job.number
                    self.is_draining = True  # the others go on, and what this one started dies when they are done
                    self.abandon(job)
                    self._answer(job, self._too_slow)
        return NO_JOB


@cache
def _warn_of_blocking() -> None:
    logger.warning(
        "An async reward or environment has blocked its worker for over a second, while other calls waited there. "
        "Move that work to asyncio.to_thread, or set data.calls_per_worker=1."
    )
