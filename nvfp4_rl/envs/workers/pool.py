"""One sampler's workers, and which of them gets a call. They are served in a thread, so nothing waits for one."""

import asyncio
import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from nvfp4_rl.background import BackgroundLoop
from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.math.equivalence import MAX_GRADERS
from nvfp4_rl.envs.scoring import RewardSignature, Scoring
from nvfp4_rl.envs.workers.calls import Abandon, Answer, Begin, Call, Lost, Resume, Score
from nvfp4_rl.envs.workers.fork_server import ForkServer, Started, await_import, inspect_functions
from nvfp4_rl.envs.workers.process import Process
from nvfp4_rl.envs.workers.sharing import NO_JOB
from nvfp4_rl.envs.workers.slot import Job, Slot
from nvfp4_rl.envs.workers.stopwatch import Stopwatch
from nvfp4_rl.errors import UserError

_SLOW_SECONDS = 0.02  # quicker calls are not worth another process

logger = logging.getLogger(__name__)


class Workers:
    """A pool of processes for rewards and environments.

    Rewards go to whichever worker is free. An episode stays with one. Once there are as many workers as are allowed,
    up to `calls_per_worker` async calls wait in each at the same time.
    """

    def __init__(
        self, scorings: Sequence[Scoring], concurrency: int, timeout: float, calls_per_worker: int = 1
    ) -> None:
        self._scorings = tuple(scorings)
        self._inspection = inspect_functions(self._scorings, timeout)
        self._timeout = timeout
        self._limit = self._most_workers(concurrency)
        self._calls_per_worker = calls_per_worker
        self._fork_server: ForkServer | None = None
        self._starting = threading.Lock()
        self._closed = False
        self._answers: SimpleQueue[tuple[Any, Answer] | Exception] = SimpleQueue()
        # Only the background thread touches the rest.
        self._background = BackgroundLoop(on_error=self._answers.put)
        self._background.loop.set_default_executor(ThreadPoolExecutor(2 * self._limit))
        self._slots: dict[Slot, asyncio.Task[None]] = {}
        self._numbers = count(NO_JOB + 1)
        self._episodes: dict[int, Job] = {}
        self._unassigned: deque[Job] = deque()
        self._growth: asyncio.TimerHandle | None = None

    @property
    def may_have_agents(self) -> bool:
        """Whether an environment is async, and so gets a key to the endpoint."""
        return any(each.environment and self.signature(each).is_async for each in self._scorings)

    def signature(self, scoring: Scoring) -> RewardSignature:
        return self._inspection.signatures[scoring]

    def submit(self, tag: Any, call: Call, stopwatch: Stopwatch | None = None) -> None:
        """Queue a call. `answers` gives `tag` back, with the call's answer. An episode may bring its `stopwatch`."""
        self._background.loop.call_soon_threadsafe(self._accept, tag, call, stopwatch or Stopwatch())

    def answers(self, patience: float = 0) -> list[tuple[Any, Answer]]:
        """Return what has come in. Wait at most `patience` seconds for the first."""
        arrived: list[tuple[Any, Answer]] = []
        with suppress(Empty):
            while True:
                answer = self._answers.get(timeout=0 if arrived else patience)
                if isinstance(answer, Exception):  # such as that no worker could start: the job's, and no episode's
                    raise answer
                arrived.append(answer)
        return arrived

    def close(self) -> None:
        self._closed = True
        self._background.close()
        if self._fork_server:
            self._fork_server.close()

    @property
    def _vacancies(self) -> int:
        """A worker that drains is replaced at once, unless there may be only one."""
        return self._limit - sum(self._limit == 1 or not slot.is_draining for slot in self._slots)

    def _most_workers(self, concurrency: int) -> int:
        if all(scoring.is_shipped for scoring in self._scorings):  # none of them waits for anything
            return min(concurrency, MAX_GRADERS)
        if self._inspection.uses_gpu and concurrency > 1:
            logger.warning("Importing the reward starts CUDA, so one process makes all calls.")
            return 1
        if not self._inspection.survives_fork and concurrency > 1:
            logger.info("Importing the reward opens a thread, a connection or a file, so each worker imports it anew.")
        return concurrency

    def _accept(self, tag: Any, call: Call, stopwatch: Stopwatch) -> None:
        match call:
            case Score() | Begin():
                job = Job(next(self._numbers), tag, call, self.signature(call.scoring).is_async, stopwatch)
                if isinstance(call, Begin):
                    self._episodes[call.episode] = job
                    job.is_suspect = call.is_suspect
                self._unassigned.append(job)
                self._assign()
            # An episode that is unknown has ended, and the answer that says so is on its way.
            case Resume() if (known := self._episodes.get(call.episode)) and known.slot:
                known.tag, known.call = tag, call
                known.slot.call(known)
            case Abandon() if (known := self._episodes.pop(call.episode, None)) and known.slot:
                known.slot.abandon(known)

    def _answer(self, job: Job, answer: Answer) -> None:
        if isinstance(job.call, Score) and isinstance(answer, Lost):
            job.is_suspect |= answer.is_suspect
            self._unassigned.appendleft(job)
        else:
            if not isinstance(job.call, Score) and not isinstance(answer, Turn):
                self._episodes.pop(job.call.episode, None)
            self._answers.put((job.tag, answer))
        self._assign()

    def _assign(self) -> None:
        while self._unassigned and (slot := self._slot_for(self._unassigned[0])):
            slot.call(self._unassigned.popleft())
        if self._unassigned and self._vacancies > 0 and not self._growth:
            self._growth = asyncio.get_running_loop().call_later(_SLOW_SECONDS / 2, self._grow)

    def _slot_for(self, job: Job) -> Slot | None:
        slots = [slot for slot in self._slots if slot.takes_jobs]
        may_grow = self._vacancies > 0
        if job.is_suspect:
            return next((slot for slot in slots if not slot.jobs), None) or (self._add_slot() if may_grow else None)
        if isinstance(job.call, Begin):  # it cannot move when it turns out to block, so episodes spread out at once
            if may_grow and all(slot.jobs for slot in slots):
                return self._add_slot()
            return min(slots, key=lambda slot: len(slot.jobs), default=None)
        if may_grow and not slots:
            self._add_slot()
        freest = min((slot for slot in slots if slot.has_room), key=lambda slot: len(slot.under_way), default=None)
        return None if freest and freest.under_way and may_grow else freest

    def _grow(self) -> None:
        """Double the workers, up to the limit, while rewards queue behind slow calls."""
        self._growth = None
        starts = [min(slot.under_way.values(), default=0) for slot in self._slots if slot.takes_jobs]
        if all(starts) and time.monotonic() - min(starts, default=0) >= _SLOW_SECONDS:
            for _ in range(min(len(starts), len(self._unassigned), self._vacancies)):
                self._add_slot()
        self._assign()

    def _add_slot(self) -> Slot:
        slot = Slot(self._calls_per_worker, self._timeout, self._answer)
        self._slots[slot] = self._background.spawn(self._run(slot))
        return slot

    async def _run(self, slot: Slot) -> None:
        process = await Process.of(*await asyncio.to_thread(self._start))
        asyncio.get_running_loop().call_soon(self._assign)
        left = await slot.attend(process)
        del self._slots[slot]
        for job, answer in left.items():
            self._answer(job, answer)
        self._assign()

    def _start(self) -> tuple[ForkServer, Started]:
        with self._starting:
            if self._closed:
                raise UserError("the workers are closed.")
            if self._fork_server is None:
                self._fork_server = ForkServer()
                atexit.register(self.close)
                self._fork_server.load(self._scorings if self._inspection.survives_fork else (), self._timeout)
        started = self._fork_server.start_worker(self._scorings)
        await_import(started.calls, self._scorings, self._timeout)
        return self._fork_server, started
