"""How the jobs in one worker share it. A job is an episode, or one call of a reward.

Only one runs at any moment. The sampler can see which, so it knows whom a hang or a crash is due to. And each has
the working folder and the global random generators to itself, so that the order in which they run changes nothing.
"""

import asyncio
import mmap
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any

from nvfp4_rl.envs.workers.forks import ending_children
from nvfp4_rl.patches import collected_transports

NO_JOB = 0


class Activity:
    """What a worker is running, in memory that its sampler can read while it hangs."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 16)
        self._numbers = memoryview(mmap.mmap(descriptor, 16)).cast("q")

    def read(self) -> tuple[int, int]:
        """Return the job, and a count that changes whenever that gives way."""
        return self._numbers[0], self._numbers[1]

    def write(self, job: int) -> None:
        self._numbers[0] = job
        self._numbers[1] += 1


class Share:
    """One job's."""

    _owner: "Share | None" = None  # of the process's state

    def __init__(self, number: int, activity: Activity, folder: str) -> None:
        self.context = Context()  # of its tasks, and of those that they start
        self.context.run(_current.set, self)
        self._number = number
        self._activity = activity
        self._states: list[tuple[Callable[[Any], None], Any]] = [(os.chdir, folder)]

    def seed(self, seed: str) -> None:
        self._take_over()
        random.seed(f"global {seed}")
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(random.getrandbits(32))

    @contextmanager
    def running(self) -> Iterator[None]:
        self._take_over()
        self._activity.write(self._number)
        try:
            with ending_children():
                yield
        finally:
            self._activity.write(NO_JOB)

    def _take_over(self) -> None:
        if (owner := Share._owner) is self:
            return
        if owner:
            owner._states = [(random.setstate, random.getstate())]
            with suppress(FileNotFoundError):  # it was a temporary one
                owner._states.append((os.chdir, os.getcwd()))  # noqa: PTH109
            if numpy_random := sys.modules.get("numpy.random"):
                owner._states.append((numpy_random.set_state, numpy_random.get_state()))
        for restore, state in self._states:
            with suppress(FileNotFoundError):
                restore(state)
        Share._owner = self


_current: ContextVar[Share] = ContextVar("share")


class SharedLoop(asyncio.SelectorEventLoop):
    """An event loop that runs each step of a task as its job's."""

    def __init__(self) -> None:
        super().__init__()
        collected_transports.apply()

    def call_soon[*Ts](
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.Handle:
        return super().call_soon(_run_as_its_job, callback, *args, context=context)


def _run_as_its_job[*Ts](callback: Callable[[*Ts], object], /, *args: *Ts) -> None:
    if (share := _current.get(None)) is None:
        callback(*args)
        return
    # The task has stored these two as its result. Let through, they would also stop the loop.
    with suppress(SystemExit, KeyboardInterrupt), share.running():
        callback(*args)
