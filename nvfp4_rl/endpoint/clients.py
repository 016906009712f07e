"""Who holds a key. An episode's agents are bound by the run and recorded. Those who talk to `serve` are neither."""

import secrets
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from random import Random
from typing import ClassVar, NamedTuple

from nvfp4_rl.data.chat import Variables
from nvfp4_rl.endpoint.history import History
from nvfp4_rl.endpoint.queries import Query, Refusal
from nvfp4_rl.engine.requests import Completion, SamplingParams
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.envs.workers.stopwatch import Stopwatch

_SETTINGS_THAT_DO_NOTHING = {"repetition_penalty": 1}  # beside 0, for all the others
_GUESTS_REPLIES = 1024


@dataclass(eq=False, kw_only=True)
class Client(ABC):
    rules: Rules
    temperature: float
    system_prompt: str | None = None  # of the seat `policy`
    variables: Variables = None
    group: int = 0
    history: History = field(default_factory=History)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    ran_out: bool = False  # whether a limit of the run refused its last request

    streams_live: ClassVar[bool]

    @abstractmethod
    def admit(self, query: Query, prompt: Sequence[int]) -> tuple[SamplingParams, list[int]]:
        """Return how to sample for a query, and a seed for each reply."""

    @abstractmethod
    def record(self, seat: str, completion: Completion, text: str) -> None:
        """Take note of a reply that the client gets."""


class Sampled(NamedTuple):
    seat: str
    completion: Completion
    text: str
    is_truncated: bool  # by the run's limits. The client's own are its choice


@dataclass(frozen=True, order=True)
class _Record:
    """A reply without its lists of tokens, since every turn of a long chat would hold two of the whole chat."""

    round: int
    prompt_length: int
    tokens: "array[int]"
    seat: str
    bare: Sampled = field(compare=False)

    def whole(self) -> Sampled:
        tokens, completion = list(self.tokens), self.bare.completion
        request = replace(completion.request, prompt=tokens[: self.prompt_length])
        return self.bare._replace(completion=replace(completion, request=request, tokens=tokens))


@dataclass(eq=False, kw_only=True)
class Agents(Client):
    """Those of one episode."""

    seed: str
    max_replies: int
    _repeats: Counter[bytes] = field(default_factory=Counter)
    _round: int = 0  # requests that overlap in time share one
    _records: list[_Record] = field(default_factory=list)

    # Decoding a reply again and again would hold up the sampler, and an agent waits for its end anyway.
    streams_live = False

    @property
    def seats(self) -> set[str]:
        return {each.seat for each in self._records}

    def admit(self, query: Query, prompt: Sequence[int]) -> tuple[SamplingParams, list[int]]:
        """A seed follows from the prompt and how often it has come, so the order of other requests changes no token."""
        if self._repeats.total() + query.samples > self.max_replies:
            self.ran_out = True
            raise Refusal(f"This episode has had its {self.max_replies} replies, by endpoint.max_replies.")
        self._round += not self.stopwatch.requests
        digest = sha256(repr((self.seed, query.seat, query.seed)).encode() + array("i", prompt).tobytes()).digest()
        first = self._repeats[digest]
        self._repeats[digest] += query.samples
        seeds = [Random(f"{digest.hex()} {first + each}").getrandbits(63) for each in range(query.samples)]
        return self.rules.sampling(self.temperature), seeds

    def record(self, seat: str, completion: Completion, text: str) -> None:
        prompt, tokens, routes = completion.request.prompt, array("i", completion.tokens), completion.routes
        earlier = (each for each in reversed(self._records) if tokens[: len(each.tokens)] == each.tokens)
        if routes and (parent := next(earlier, None)):  # one copy serves both
            routes[: len(parent.bare.completion.routes)] = parent.bare.completion.routes
        is_truncated = not completion.stopped and len(completion.logprobs) >= self.rules.room_after(prompt)
        bare = replace(completion, request=replace(completion.request, prompt=[]), tokens=[])
        self._records.append(_Record(self._round, len(prompt), tokens, seat, Sampled(seat, bare, text, is_truncated)))

    def replies(self) -> Iterator[Sampled]:
        """Yield them in the order in which they came, and those that overlapped in that of their prompts' lengths."""
        return (each.whole() for each in sorted(self._records))


@dataclass(eq=False, kw_only=True)
class Guests(Client):
    """They choose how to sample."""

    history: History = field(default_factory=lambda: History(_GUESTS_REPLIES))

    streams_live = True

    def admit(self, query: Query, prompt: Sequence[int]) -> tuple[SamplingParams, list[int]]:
        settings = dict(query.sampling)
        temperature = settings.pop("temperature", self.temperature)
        top_k, top_p = settings.pop("top_k", self.rules.top_k), settings.pop("top_p", self.rules.top_p)
        for name, value in settings.items():
            if value and value != _SETTINGS_THAT_DO_NOTHING.get(name):
                raise Refusal(f"{name} is not supported. temperature, top_k and top_p are.")
        rng = secrets.SystemRandom() if query.seed is None else Random(query.seed)
        sampling = SamplingParams(temperature, top_k if top_k and top_k > 0 else None, top_p)
        return sampling, [rng.getrandbits(63) for _ in range(query.samples)]

    def record(self, seat: str, completion: Completion, text: str) -> None:
        pass
