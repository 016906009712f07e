"""Episodes of several turns. An environment asks the policy for replies, and returns a reward for each seat.

It is an async function of a problem and an `Episode`, or a generator that yields `Turn`s and is sent the replies.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any
from urllib.parse import quote

from nvfp4_rl.envs.problem import Message, Prompt, Reply, Tools, message_from
from nvfp4_rl.envs.results import Ending
from nvfp4_rl.errors import UserError

POLICY = "policy"  # the seat that plays unless another is named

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
    seat: str = POLICY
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


@dataclass(frozen=True)
class Access:
    """How an episode's agents reach the policy."""

    base_url: str = ""
    api_key: str = field(default="", repr=False)


class Episode:
    """An async environment's hold on the policy.

    Attributes:
        rng: randomness from it lets a run be repeated and resumed.
        base_url: of an endpoint that speaks OpenAI's Chat Completions and Anthropic's Messages.
        api_key: for that endpoint. What is sampled with it belongs to this episode, and it ends with the episode.
    """

    def __init__(self, rng: Random, access: Access) -> None:
        self.rng = rng
        self.base_url = access.base_url
        self.api_key = access.api_key
        self._asked: asyncio.Queue[tuple[Turn, asyncio.Future[Reply]]] = asyncio.Queue()

    def api_key_for(self, seat: str) -> str:
        """Return a key whose replies belong to another seat than `policy`, with a reward of its own."""
        return f"{self.api_key}.{quote(seat)}"

    async def reply(self, messages: Said, seat: str = POLICY, tools: Tools = ()) -> Reply:
        """Return the policy's reply. The arguments are those of a `Turn`."""
        answer = asyncio.get_running_loop().create_future()
        self._asked.put_nowait((Turn(messages, seat, tools), answer))
        return await answer


class GeneratorPlay:
    """One episode, run from one turn to the next."""

    def __init__(self, game: Game) -> None:
        self._game = game

    def advance(self, reply: Reply | None) -> Turn | Ending:
        """Run to the next turn or the end. The first call has no reply."""
        try:
            return _checked(next(self._game) if reply is None else self._game.send(reply))
        except StopIteration as end:
            return Ending.of(end.value)

    def close(self) -> None:
        """End it early, so that its `finally` blocks run."""
        self._game.close()


class AsyncPlay:
    """The same for an async environment. That goes on between the calls, if it has more to do than wait."""

    def __init__(self, environment: Callable[[Episode], Coroutine[Any, Any, object]], episode: Episode) -> None:
        self._environment = environment
        self._episode = episode
        self._task: asyncio.Task[object] | None = None
        self._answer: asyncio.Future[Reply] | None = None

    async def advance(self, reply: Reply | None) -> Turn | Ending:
        self._task = self._task or asyncio.create_task(self._environment(self._episode))
        if self._answer and reply is not None and not self._answer.cancelled():
            self._answer.set_result(reply)
        asked = asyncio.create_task(self._episode._asked.get())
        try:
            await asyncio.wait([asked, self._task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asked.cancel()
        if self._task.done():
            return Ending.of(self._task.result())
        turn, self._answer = asked.result()
        return _checked(turn)

    def close(self) -> None:
        if self._task:
            self._task.cancel()


type Play = GeneratorPlay | AsyncPlay


def _checked(turn: object) -> Turn:
    if not isinstance(turn, Turn):
        raise UserError(f"an environment must yield nvfp4_rl.Turn objects, not {turn!r:.200}.")
    if isinstance(turn.tools, Mapping) or not all(isinstance(tool, Mapping) for tool in turn.tools):
        raise UserError(
            f"tools must be a list of JSON schemas, not {turn.tools!r:.200}. "
            "transformers.utils.get_json_schema makes one from a function."
        )
    return Turn(turn.prompt, turn.seat, tuple(turn.tools))
