"""One sampler's workers. Each has a thread here that hands it calls and minds their time, so nothing waits for one."""

import atexit
import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.math.equivalence import MAX_GRADERS, are_equal
from nvfp4_rl.envs.scoring import RewardSignature, Scoring
from nvfp4_rl.envs.workers.calls import Answer, Begin, Call, Comparison, Failure, Score
from nvfp4_rl.envs.workers.fork_server import ForkServer, await_import, inspect_functions
from nvfp4_rl.errors import UserError

_SLOW_SECONDS = 0.02  # quicker calls are not worth another process

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Slot:
    """A place for one worker. After a crash or a time-out, a new process takes it."""

    calls: deque[tuple[Any, Call]] = field(default_factory=deque)  # of the episodes that live in its process
    episodes: int = 0
    pid: int | None = None
    connection: Connection | None = None
    busy_since: float | None = None


class Workers:
    """A pool of processes for rewards and environments.

    Rewards go to whichever worker is free. An episode stays with one, which it may share with others.
    """

    def __init__(self, scorings: Sequence[Scoring], concurrency: int, timeout: float) -> None:
        self._scorings = tuple(scorings)
        self._inspection = inspect_functions(self._scorings, timeout)
        self._timeout = timeout
        self._limit = self._most_workers(concurrency)
        self._fork_server: ForkServer | None = None
        self._starting = threading.Lock()
        self._changed = threading.Condition()
        self._closed = False
        self._slots: list[_Slot] = []
        self._homes: dict[int, _Slot] = {}
        self._unassigned: deque[tuple[Any, Call]] = deque()
        self._answers: SimpleQueue[tuple[Any, Call, Answer | Exception]] = SimpleQueue()

    def signature(self, scoring: Scoring) -> RewardSignature:
        return self._inspection.signatures[scoring]

    def submit(self, tag: Any, call: Call) -> None:
        """Queue a call. `answers` gives `tag` back, with the call's answer."""
        with self._changed:
            if isinstance(call, Score):
                self._unassigned.append((tag, call))
                if not self._slots:
                    self._add_slot()
            else:
                if isinstance(call, Begin):
                    self._homes[call.episode] = self._emptiest_slot()
                    self._homes[call.episode].episodes += 1
                self._homes[call.episode].calls.append((tag, call))
            self._changed.notify_all()

    def answers(self, patience: float = 0) -> list[tuple[Any, Answer]]:
        """Return what has come in. Wait at most `patience` seconds for the first."""
        self._grow()
        arrived: list[tuple[Any, Answer]] = []
        with suppress(Empty):
            while True:
                tag, call, answer = self._answers.get(timeout=0 if arrived else patience)
                if isinstance(answer, Exception):
                    raise answer
                if not isinstance(call, Score) and not isinstance(answer, Turn):
                    self._homes.pop(call.episode).episodes -= 1
                arrived.append((tag, answer))
        return arrived

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._fork_server:
            self._fork_server.close()

    def _most_workers(self, concurrency: int) -> int:
        if all(scoring.is_shipped for scoring in self._scorings):  # none of them waits for anything
            return min(concurrency, MAX_GRADERS)
        if self._inspection.uses_gpu and concurrency > 1:
            logger.warning("Importing the reward starts CUDA, so one process makes all calls, one after another.")
            return 1
        if not self._inspection.survives_fork and concurrency > 1:
            logger.info("Importing the reward opens a thread, a connection or a file, so each worker imports it anew.")
        return concurrency

    def _emptiest_slot(self) -> _Slot:
        """Choose a new episode's worker.

        An episode cannot move later, when it turns out to wait, so episodes spread over all that are allowed.
        """
        if len(self._slots) < self._limit and all(slot.episodes for slot in self._slots):
            self._add_slot()
        return min(self._slots, key=lambda slot: slot.episodes)

    def _grow(self) -> None:
        """Double the workers, up to the limit, while rewards queue behind slow calls."""
        room = min(len(self._slots), len(self._unassigned), self._limit - len(self._slots))
        starts = [slot.busy_since for slot in self._slots]
        if room and all(starts) and time.monotonic() - min(filter(None, starts)) >= _SLOW_SECONDS:
            for _ in range(room):
                self._add_slot()

    def _add_slot(self) -> None:
        self._slots.append(slot := _Slot())
        threading.Thread(target=self._attend, args=(slot,), daemon=True).start()

    def _attend(self, slot: _Slot) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or slot.calls or self._unassigned)
                if self._closed:
                    break
                tag, call = (slot.calls or self._unassigned).popleft()
            answer: Answer | Exception
            try:
                answer = self._make(call, slot)
            except Exception as error:  # no worker could start: that is the job's failure, and not one episode's
                answer = error
            slot.busy_since = None
            self._answers.put((tag, call, answer))
        if slot.connection:
            slot.connection.close()

    def _make(self, call: Call, slot: _Slot) -> Answer:
        connection = slot.connection or self._start(slot)
        slot.busy_since = time.monotonic()
        try:
            connection.send(call)
            if (answer := self._await_answer(connection, slot)) is not None:
                return answer
        except (EOFError, ConnectionError):
            status = self._end(slot)
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            return Failure(f"its process {how}.")
        except (ImportError, AttributeError) as error:
            return Failure(f"a turn holds an object of the environment's own, and not plain data: {error}")
        except RuntimeError as error:  # the math grader's
            self._end(slot)
            return Failure(str(error))
        self._end(slot)
        return Failure(f"it did not return within data.timeout, {self._timeout:g} s.")

    def _await_answer(self, connection: Connection, slot: _Slot) -> Answer | None:
        """Return the worker's answer, or None at the time-out. Math comparisons made for it here do not count."""
        left = self._timeout
        while True:
            start = time.monotonic()
            if not connection.poll(max(left, 0)):
                return None
            left -= time.monotonic() - start
            message = connection.recv()
            if not isinstance(message, Comparison):
                return message
            connection.send(are_equal(message.label, message.value))

    def _start(self, slot: _Slot) -> Connection:
        with self._starting:
            if self._closed:
                raise UserError("the workers are closed.")
            if self._fork_server is None:
                self._fork_server = ForkServer()
                atexit.register(self.close)
                self._fork_server.load(self._scorings if self._inspection.survives_fork else (), self._timeout)
        slot.pid, slot.connection = self._fork_server.start_worker(self._scorings)
        await_import(slot.connection, self._scorings, self._timeout)
        return slot.connection

    def _end(self, slot: _Slot) -> int:
        assert self._fork_server and slot.pid and slot.connection
        status = self._fork_server.end_worker(slot.pid)
        slot.connection.close()
        slot.connection = None
        return status
