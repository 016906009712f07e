"""A worker's life. It takes one call at a time, in its main thread, so signals and thread-shy code work."""

import asyncio
import inspect
import os
import pickle
import random
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache, cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any

from nvfp4_rl.envs.environments import Play, Turn
from nvfp4_rl.envs.math.equivalence import graders
from nvfp4_rl.envs.problem import Reply
from nvfp4_rl.envs.scoring import Environment, Rewards, load_scoring
from nvfp4_rl.envs.workers.calls import Abandon, Answer, Begin, Call, Comparison, Failure, Lost, Resume, Score
from nvfp4_rl.envs.workers.forks import ending_children
from nvfp4_rl.errors import UserError

loaded = cache(load_scoring)


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._plays: dict[int, Play] = {}
        self._pid = os.getpid()
        self._asking = threading.Lock()
        self._in_call = False
        self._awaits_reply = False

    def serve(self) -> None:
        """Answer calls until the sampler closes the connection."""
        graders.delegate = self._compare_in_sampler
        with ending_children(), suppress(EOFError, ConnectionError):  # a background task may fork between calls
            while True:
                call = self._next_call()
                self._in_call = True
                answer = self._pickled_answer(call)
                with self._asking:
                    self._in_call = False
                    self._drop_late_reply()
                self._connection.send_bytes(answer)
        for episode in list(self._plays):
            self._pickled_answer(Abandon(episode))

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """The event loop of all calls, since clients keep their connections in it."""
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        return loop

    def _next_call(self) -> Call:
        if self._plays:  # their background tasks, such as a connection's pings, go on while the policy writes
            readable = asyncio.Event()
            self._loop.add_reader(self._connection.fileno(), readable.set)
            self._loop.run_until_complete(readable.wait())
            self._loop.remove_reader(self._connection.fileno())
        return self._connection.recv()

    def _compare_in_sampler(self, label: str, value: str) -> bool | None:
        """Return the verdict of the sampler's math graders, or None between calls and in a fork of this process."""
        if os.getpid() != self._pid:
            return None
        with self._asking:
            if not self._in_call:
                return None
            self._drop_late_reply()
            self._connection.send(Comparison(label, value))
            self._awaits_reply = True
            reply = self._connection.recv()
            self._awaits_reply = False
            return reply

    def _drop_late_reply(self) -> None:
        """Discard the verdict of a comparison that the user's alarm cut short."""
        if self._awaits_reply:
            self._connection.recv()
            self._awaits_reply = False

    def _pickled_answer(self, call: Call) -> bytes:
        try:
            with ending_children():
                return pickle.dumps(self._answer(call))
        except UserError as error:
            return pickle.dumps(Failure(str(error)))
        except BaseException as error:  # even `sys.exit(0)` is a failure
            return pickle.dumps(Failure(_users_traceback(error)))

    def _answer(self, call: Call) -> Answer:
        match call:
            case Score():
                _seed_global_generators(call.seed)
                rewards = loaded(call.scoring)
                assert isinstance(rewards, Rewards)
                return rewards.score(call.problem, call.responses, call.context, self._finish)
            case Begin():
                _seed_global_generators(f"begin {call.seed}")
                environment = loaded(call.scoring)
                assert isinstance(environment, Environment)
                return self._advance(call.episode, environment.begin(call.problem, Random(call.seed), self._loop), None)
            case Resume():
                _seed_global_generators(call.seed)
                play = self._plays.pop(call.episode, None)
                return self._advance(call.episode, play, call.reply) if play else Lost()
            case Abandon():
                if play := self._plays.pop(call.episode, None):
                    play.close()
                return []

    def _advance(self, episode: int, play: Play, reply: Reply | None) -> Answer:
        outcome = play.advance(reply)
        if isinstance(outcome, Turn):
            self._plays[episode] = play
            return outcome
        return [outcome]

    def _finish(self, returned: Any) -> Any:
        result = self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned
        if os.getpid() != self._pid:  # or a forked child would go on to score the rest of the batch
            raise SystemExit
        return result


def _seed_global_generators(seed: str) -> None:
    """Seed `random` and NumPy, so that a call draws the same numbers in any worker."""
    random.seed(f"global {seed}")
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(random.getrandbits(32))


def _users_traceback(error: BaseException) -> str:
    """Format an error without the frames that lead to the user's code."""
    ours = (str(Path(__file__).parent.parent), str(Path(asyncio.__file__).parent))
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
