"""Calls to a job's ranks that survive an interrupt."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from nvfp4_rl.api.ranks import Ranks
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.calls import LossAnswer, LossQuery


class Calls:
    """Each runs in a thread, where Ctrl-C cannot cut a message in two. It then runs to its end before the next."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._lock = threading.RLock()
        self._last: list[Future[list[Any]]] = []

    def make(self, message: object, loss: Callable[[LossQuery], LossAnswer | None] | None = None) -> list[Any]:
        """Return every rank's answer."""
        return self.make_later(message, loss).result()

    def make_later(
        self, message: object, loss: Callable[[LossQuery], LossAnswer | None] | None = None
    ) -> Future[list[Any]]:
        if isinstance(threading.current_thread(), _CallThread):
            raise UserError("a loss cannot call the policy, which is waiting for it. Pass what it needs as a column.")
        answers: Future[list[Any]] = Future()

        def run() -> None:
            wait(earlier)
            try:
                if self._ranks.has_ended:
                    raise UserError("this Policy is closed, or its job has failed. Make a new one.")
                answers.set_result(self._ranks.ask(message, loss))
            except BaseException as error:
                answers.set_exception(error)

        with self._lock:
            earlier, self._last = self._last, [answers]
            _CallThread(target=run, daemon=True).start()
        return answers

    def close(self) -> None:
        """Wait for the call that is under way. An interrupt kills the ranks."""
        self._ranks.hang_up()
        try:
            if not isinstance(threading.current_thread(), _CallThread):  # where the garbage collector may call this
                wait(self._last)
            self._ranks.close()
        except KeyboardInterrupt:
            self._ranks.kill()
            raise


class _CallThread(threading.Thread):
    pass
