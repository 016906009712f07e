"""The time that counts towards `data.timeout`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """How long a user's function has gone on since the policy's last reply. Any thread may call it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._pauses = 0
        self._lock = threading.Lock()

    def add(self, seconds: float) -> None:
        with self._lock:
            self.seconds += 0 if self._pauses else seconds

    def reset(self) -> None:
        with self._lock:
            self.seconds = 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the function waits for the policy. Pauses may overlap."""
        with self._lock:
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
