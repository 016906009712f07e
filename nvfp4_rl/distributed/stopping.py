"""Ending a job early, at a point where all ranks can save."""

import logging
import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nvfp4_rl.distributed.world import World

logger = logging.getLogger(__name__)


class Stopped(Exception):
    """Raised on every rank together, while the trainer holds a completed step. A signal has no `failure`."""

    def __init__(self, failure: Exception | None = None) -> None:
        super().__init__()
        self.failure = failure


@contextmanager
def raising_failures() -> Iterator[None]:
    """For a job that has nothing to save first."""
    try:
        yield
    except Stopped as stopped:
        raise stopped.failure or stopped from None


class StopSignal:
    def __init__(self) -> None:
        self.received = False

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGURG):
            signal.signal(number, self._receive)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, self._hang_up)

    def check(self, world: World, failure: Exception | None = None) -> None:
        """Stop if any rank has had a signal or a failure. Every rank must call this."""
        signals, failures = zip(*world.gather([(self.received, failure)]), strict=True)
        failure = next(filter(None, failures), None)
        if any(signals):
            if failure:  # the signal may be its cause, and if not it will come again
                logger.warning(f"While stopping: {failure}")
            raise Stopped
        if failure:
            raise Stopped(failure)

    def _receive(self, *_: Any) -> None:
        self.received = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # for a job that does not reach the next stop

    def _hang_up(self, *_: Any) -> None:
        """Writing to a terminal or a pipe that is gone raises an error, which must not come before the save."""
        outputs = select.poll()
        for descriptor in (1, 2):
            outputs.register(descriptor, select.POLLHUP | select.POLLERR)
        for descriptor, _event in outputs.poll(0):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        self._receive()
