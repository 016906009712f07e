"""The program of one rank that a user's program has started. Its argument is the descriptor of their socket."""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from nvfp4_rl.commands.starting import entered, explained, log_to_terminal, on_this_rank, train_here
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import EXPLAINED, Outage
from nvfp4_rl.jobs.calls import Call, Failed, Start, send

if TYPE_CHECKING:
    from nvfp4_rl.jobs.session import Session


class Caller:
    """The user's program. When it closes the socket or dies, the job stops as after a signal."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._messages: SimpleQueue[Any] = SimpleQueue()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup is meant for the caller
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, message: object) -> Any:
        """Send a message and return the next one, which is None once the caller is gone."""
        self.tell(message)
        return self.next()

    def tell(self, message: object) -> None:
        with suppress(ConnectionError):
            send(self._connection, message)

    def next(self) -> Any:
        if (message := self._messages.get()) is EOFError:
            self._messages.put(message)
            return None
        return message

    def _listen(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._messages.put(self._connection.recv())
        finally:
            os.kill(os.getpid(), signal.SIGHUP)
            self._messages.put(EOFError)


def main() -> None:
    caller = Caller(int(sys.argv[1]))
    start: Start = caller.next()
    log_to_terminal()
    recipe = None
    try:
        recipe = entered(load_recipe(start.recipe, start.settings))
        if start.is_for_own_loop:
            _serve(recipe.for_own_loop(), caller)
        else:
            caller.tell(train_here(recipe))
    except Exception as error:
        caller.tell(Failed(_for_the_caller(error, recipe), is_fatal=True))
        sys.exit(1)


def _serve(recipe: Recipe, caller: Caller) -> None:
    recipe, spec, device_type = on_this_rank(recipe, "train")
    from nvfp4_rl.distributed.stopping import Stopped
    from nvfp4_rl.jobs.session import train

    def loop(session: "Session") -> None:
        try:
            _answer_calls(session, caller)
        except Stopped as stopped:  # the steps were the caller's to save
            raise stopped.failure or Outage("a signal has stopped the job.") from None

    if not train(recipe, spec, device_type, loop):
        raise Outage("a signal has stopped the job before RL. Its steps are saved.")


def _answer_calls(session: "Session", caller: Caller) -> None:
    from nvfp4_rl.jobs.own_loop import OwnLoop

    loop = OwnLoop(session, caller.ask)
    call: Call | None = caller.ask(loop.step())
    while call:
        try:
            answer = getattr(loop, call.method)(*call.arguments)
        except EXPLAINED as error:
            answer = Failed(_for_the_caller(error, session.job.recipe), is_fatal=False)
        call = caller.ask(answer)


def _for_the_caller(raised: Exception, recipe: Recipe | None) -> Exception:
    """Other errors become text, since unpickling one could import half of Megatron."""
    error = explained(raised, recipe)
    if isinstance(error, EXPLAINED):
        return error
    return Outage(f"rank {os.environ.get('RANK', 0)} failed:\n{''.join(traceback.format_exception(error))}")


if __name__ == "__main__":
    main()
