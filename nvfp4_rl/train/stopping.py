"""Stopping on a signal, at a point where all ranks can save."""

import signal
from typing import Any

from nvfp4_rl.model.parallel import World


class Stopped(Exception):
    """Raised on every rank together."""


class StopSignal:
    def __init__(self) -> None:
        self.received = False

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGURG):
            signal.signal(number, self._receive)

    def check(self, world: World) -> None:
        """Every rank must call this."""
        if any(world.gather([self.received])):
            raise Stopped

    def _receive(self, *_: Any) -> None:
        self.received = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # for a job that does not reach the next stop
