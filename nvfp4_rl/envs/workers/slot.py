"""The jobs of one worker: handing it their calls, minding their time, and who is to blame when it has to end."""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.workers.calls import Abandon, Answer, Call, Failure, Lost
from nvfp4_rl.envs.workers.process import Process
from nvfp4_rl.envs.workers.sharing import NO_JOB
from nvfp4_rl.envs.workers.stopwatch import Stopwatch


@dataclass(eq=False)
class Job:
    """An episode, or one call of a reward."""

    number: int
    tag: Any
    call: Call  # its latest
    is_async: bool
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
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
            self.process.calls.send((job.number, Abandon(job.number)))
            self._send_queued()

    async def attend(self, process: Process) -> dict[Job, Failure | Lost]:
        """Serve until the process has to end, and kill it. Return what became of the jobs that it still had."""
        self.process = process
        self._send_queued()
        tasks = [asyncio.create_task(each) for each in (self._receive(process), self._watch(process))]
        comparing = asyncio.create_task(process.compare_for_it())
        try:
            done, _ = await asyncio.wait([*tasks, comparing], return_when=asyncio.FIRST_COMPLETED)
            self.is_draining = True
            culprit = tasks[1].result() if tasks[1] in done else None
            grader_error = comparing.exception() if comparing in done else None
            for task in tasks:
                task.cancel()
            how = await process.kill()
        finally:
            for task in (*tasks, comparing):
                task.cancel()
            process.close()
        failure = self._too_slow
        if culprit is None:
            culprit, _ = process.activity.read()
            failure = Failure(str(grader_error or f"its process {how}."))
        guilty = self.under_way if culprit == NO_JOB else [self.jobs.get(culprit)]
        return {job: failure if job in guilty else Lost() for job in self.jobs.values()}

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
            if stuck > self._timeout and self.jobs.get(running) not in self.under_way:  # a task in the background
                return running
            for job in [each for each in self.under_way if running in (NO_JOB, each.number)]:
                job.stopwatch.add(tick)
                if job.stopwatch.seconds > self._timeout:
                    if stuck or len(self.jobs) == 1 or self._most_calls == 1:
                        return job.number
                    self.is_draining = True  # the others go on, and what this one started dies when they are done
                    self.abandon(job)
                    self._answer(job, self._too_slow)
        return NO_JOB
