"""Calls that rewrite the same file take turns, so a reward that runs its own `solution.py` gets its own result."""

import logging
import threading
from collections import Counter

logger = logging.getLogger(__name__)


class FileClaims:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owners: dict[str, object] = {}
        self._awaited: Counter[str] = Counter()
        self._has_warned = False

    def claim(self, path: str, owner: object) -> None:
        """Wait until no other owner has it. One that others wait for goes ahead, or two could wait for each other."""
        with self._changed:
            is_awaited = any(self._owners.get(awaited) is owner for awaited in +self._awaited)
            if self._owners.get(path, owner) is not owner and not is_awaited:
                if not self._has_warned:
                    logger.warning(f"Calls that write {path} run one after another. A file for each call is faster.")
                    self._has_warned = True
                self._awaited[path] += 1
                self._changed.wait_for(lambda: path not in self._owners)
                self._awaited[path] -= 1
            self._owners.setdefault(path, owner)

    def release(self, owner: object) -> None:
        with self._changed:
            self._owners = {path: holder for path, holder in self._owners.items() if holder is not owner}
            self._changed.notify_all()
