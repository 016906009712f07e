"""The time that counts towards `data.timeout`."""

import threading


class Stopwatch:
    """How long a user's function has gone on since the policy's last reply. Any thread may call it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.requests = 0  # that the policy is answering. It stands still meanwhile
        self.is_held = False  # while the policy cannot take a request
        self._lock = threading.Lock()

    def add(self, seconds: float) -> None:
        with self._lock:
            self.seconds += 0 if self.requests or self.is_held else seconds

    def reset(self) -> None:
        with self._lock:
            self.seconds = 0.0
