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
    under_way: int = 0  # requests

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


@dataclass(eq=False, kw_only=True)
class Agents(Client):
    """Those of one episode."""

    seed: str
    max_replies: int
    ran_out: bool = False
    _repeats: Counter[bytes] = field(default_factory=Counter)
    _round: int = 0  # requests that overlap in time share one
    _sampled: list[tuple[int, int, Sequence[int], Sampled]] = field(default_factory=list)

    # Decoding a reply again and again would hold up the sampler, and an agent waits for its end anyway.
    streams_live = False

    @property
    def seats(self) -> set[str]:
        return {sampled.seat for *_, sampled in self._sampled}

    def admit(self, query: Query, prompt: Sequence[int]) -> tuple[SamplingParams, list[int]]:
        """A seed follows from the prompt and how often it has come, so the order of other requests changes no token."""
        if self._repeats.total() + query.samples > self.max_replies:
            self.ran_out = True
            raise Refusal(f"This episode has had its {self.max_replies} replies, by endpoint.max_replies.")
        self._round += not self.under_way
        digest = sha256(f"{self.seed} {query.seed} ".encode() + array("i", prompt).tobytes()).digest()
        first = self._repeats[digest]
        self._repeats[digest] += query.samples
        seeds = [Random(f"{digest.hex()} {first + each}").getrandbits(63) for each in range(query.samples)]
        return self.rules.sampling(self.temperature), seeds

    def record(self, seat: str, completion: Completion, text: str) -> None:
        prompt = completion.request.prompt
        is_truncated = not completion.stopped and len(completion.logprobs) >= self.rules.room_after(prompt)
        bare = replace(completion, request=replace(completion.request, prompt=[]), tokens=[])
        sampled = Sampled(seat, bare, text, is_truncated)
        self._sampled.append((self._round, len(prompt), array("i", completion.tokens), sampled))

    def replies(self) -> Iterator[Sampled]:
        """Yield them in the order in which they came. Those that overlapped are put in one that no timing decides."""
        for _, length, tokens, sampled in sorted(self._sampled, key=lambda each: (*each[:3], each[3].seat)):
            whole = list(tokens)
            request = replace(sampled.completion.request, prompt=whole[:length])
            yield sampled._replace(completion=replace(sampled.completion, request=request, tokens=whole))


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
