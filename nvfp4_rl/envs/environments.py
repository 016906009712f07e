"""Episodes of several turns. An environment asks the policy for replies, and returns a reward for each seat.

It is an async function of a problem and an `Episode`, or a generator that yields `Turn`s and is sent the replies.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from nvfp4_rl.envs.problem import Message, Problem, Prompt, Reply, Tools, message_from
from nvfp4_rl.envs.results import Result, episode_result
from nvfp4_rl.errors import UserError

type Game = Generator["Turn", str, Mapping[str, float]]
type Said = str | Message | Mapping[str, Any] | Sequence[Message | Mapping[str, Any]]


@dataclass(frozen=True)
class Turn:
    """Asks the policy for a reply.

    Attributes:
        messages: what the seat sees that it has not seen yet. A string is a message from the user.
        seat: who replies. Each seat has its own conversation and its own reward.
        tools: the JSON schemas of what the seat may call. Its first turn sets them.
    """

    messages: Said
    seat: str = "policy"
    tools: Tools = ()

    @property
    def prompt(self) -> Prompt:
        if isinstance(self.messages, str):
            return str(self.messages)
        single = isinstance(self.messages, Message | Mapping) or not isinstance(self.messages, Sequence)
        items: Any = [self.messages] if single else self.messages
        try:
            return [message_from(item) for item in items]
        except UserError as error:
            raise UserError(f"the turn of seat '{self.seat}' {error}") from None


class Episode:
    """An async environment's hold on the policy. Randomness from `rng` lets a run be repeated and resumed."""

    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self._asked: asyncio.Queue[tuple[Turn, asyncio.Future[Reply]]] = asyncio.Queue()

    async def reply(self, messages: Said, seat: str = "policy", tools: Tools = ()) -> Reply:
        """Return the policy's reply. The arguments are those of a `Turn`."""
        answer = asyncio.get_running_loop().create_future()
        self._asked.put_nowait((Turn(messages, seat, tools), answer))
        return await answer


class Play(ABC):
    """One episode of either kind of environment, run from one turn to the next."""

    def __init__(self) -> None:
        self._seats: dict[str, None] = {}

    def advance(self, reply: Reply | None) -> Turn | Result:
        """Run to the next turn or the result. The first call has no reply."""
        try:
            turn = self._next_turn(reply)
        except StopIteration as end:
            return episode_result(end.value, list(self._seats))
        if not isinstance(turn, Turn):
            raise UserError(f"an environment must yield nvfp4_rl.Turn objects, not {turn!r:.200}.")
        if isinstance(turn.tools, Mapping) or not all(isinstance(tool, Mapping) for tool in turn.tools):
            raise UserError(
                f"tools must be a list of JSON schemas, not {turn.tools!r:.200}. "
                "transformers.utils.get_json_schema makes one from a function."
            )
        self._seats[turn.seat] = None
        return Turn(turn.prompt, turn.seat, tuple(turn.tools))

    @abstractmethod
    def close(self) -> None:
        """End it early, so that its `finally` blocks run."""

    @abstractmethod
    def _next_turn(self, reply: Reply | None) -> object:
        """Raise `StopIteration` with the environment's result at its end."""


class GeneratorPlay(Play):
    def __init__(self, game: Game) -> None:
        super().__init__()
        self._game = game

    def close(self) -> None:
        self._game.close()

    def _next_turn(self, reply: Reply | None) -> object:
        return next(self._game) if reply is None else self._game.send(reply)


class AsyncPlay(Play):
    def __init__(
        self, environment: Callable[..., Any], problem: Problem, rng: Random, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__()
        self._loop = loop
        self._episode = Episode(rng)
        self._task = loop.create_task(_ending_with_its_failure(environment(problem, self._episode)))
        self._answer: asyncio.Future[Reply] | None = None

    def close(self) -> None:
        self._task.cancel()
        self._loop.run_until_complete(self._task)

    def _next_turn(self, reply: Reply | None) -> object:
        if self._answer and reply is not None and not self._answer.cancelled():
            self._answer.set_result(reply)
        asked = self._loop.create_task(self._episode._asked.get())
        self._loop.run_until_complete(asyncio.wait([asked, self._task], return_when=asyncio.FIRST_COMPLETED))
        if not self._task.done():
            turn, self._answer = asked.result()
            return turn
        asked.cancel()
        if isinstance(result := self._task.result(), BaseException):
            raise result
        raise StopIteration(result)


async def _ending_with_its_failure(playing: Any) -> object:
    """Out of a task, `sys.exit` would stop the loop that other episodes share."""
    try:
        return await playing
    except BaseException as error:
        return error
