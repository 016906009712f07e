"""When an asyncio transport is garbage-collected, it closes its socket and still counts itself as open.

A client of `openai` or `anthropic` that was never closed is collected with its transports, and closes them in a later
task. By then their descriptors may be other connections', which the event loop stops watching. Those wait for ever.
"""

from asyncio.selector_events import _SelectorTransport  # type: ignore[attr-defined]
from functools import cache
from typing import Any


@cache
def apply() -> None:
    original = _SelectorTransport.__del__

    def finalize(self: Any) -> None:
        original(self)
        self._closing = True
        self._conn_lost += 1

    _SelectorTransport.__del__ = finalize
