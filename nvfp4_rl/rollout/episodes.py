"""What samplers are asked to play, and what they bring back."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from nvfp4_rl.data.sets import Origin
from nvfp4_rl.engine.requests import Completion
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.envs.results import Fields


@dataclass(frozen=True)
class Assignment:
    """One problem, to be played several times. `seed` and `number` decide all that is random in it."""

    number: int
    problem: Problem
    samples: int
    temperature: float
    seed: int
    evaluating: bool = False
    origin: Origin = field(default_factory=Origin)
    step: int = 0  # those that were done when it started
    piece: range | None = None  # the samples that one sampler plays, if not all

    @property
    def to_play(self) -> range:
        return self.piece or range(self.samples)

    @property
    def key(self) -> tuple[bool, str, int]:
        """The same for all of its pieces, and for no other assignment in flight."""
        return self.evaluating, self.origin.name, self.number


@dataclass(frozen=True)
class Outline:
    """What every rank knows of a trajectory's tokens."""

    length: int
    sampled: int  # how many of them the policy chose
    versions: Counter[int]  # how many each version chose
    holder: int | None = None  # the only rank that has them; None if all do


@dataclass
class Trajectory:
    """One seat's side of one episode."""

    seat: str
    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # the places in `tokens` that the policy chose
    logprobs: list[float] = field(default_factory=list)  # for each of those
    versions: list[int] = field(default_factory=list)  # for each of those
    routes: list[np.ndarray] = field(default_factory=list)
    longest_reply: int = 0
    truncated: bool = False
    prefilled: int = 0
    reward: float = math.nan
    opened: bool = True  # whether it had the episode's first turn
    sample: int = 0  # the episode's number in its group
    fields: Fields = field(default_factory=dict)  # what the episode returned beside its rewards
    replies: list[str] = field(default_factory=list)  # in an evaluation: as its reward or environment got them
    held: Outline | None = None  # once one rank keeps the bulk, and the others have it `without_bulk`

    @property
    def outline(self) -> Outline:
        return self.held or Outline(len(self.tokens), len(self.sampled), Counter(self.versions))

    def held_by(self, rank: int) -> "Trajectory":
        return replace(self, held=replace(self.outline, holder=rank))

    def without_bulk(self) -> "Trajectory":
        numbers: Fields = {name: value for name, value in self.fields.items() if not isinstance(value, str)}
        return replace(self, tokens=[], sampled=[], logprobs=[], versions=[], routes=[], replies=[], fields=numbers)

    def add(self, completion: Completion) -> None:
        self.sampled += range(len(completion.request.prompt), len(completion.tokens))
        self.logprobs += completion.logprobs
        self.versions += completion.versions
        self.routes += completion.routes[len(self.routes) :]
        self.tokens = completion.tokens
        self.prefilled += completion.prefilled
        self.longest_reply = max(self.longest_reply, len(completion.logprobs))
        self.truncated |= not completion.stopped


@dataclass(frozen=True)
class FailedEpisode:
    cause: str
    trajectories: list[Trajectory]  # as far as they got


@dataclass
class Group:
    assignment: Assignment
    trajectories: list[Trajectory]
    failures: list[FailedEpisode] = field(default_factory=list)

    @property
    def prefilled(self) -> int:
        failed = [trajectory for failure in self.failures for trajectory in failure.trajectories]
        return sum(trajectory.prefilled for trajectory in self.trajectories + failed)

    def by_seat(self) -> list[list[Trajectory]]:
        seats = dict.fromkeys(trajectory.seat for trajectory in self.trajectories)
        return [[trajectory for trajectory in self.trajectories if trajectory.seat == seat] for seat in seats]

    @property
    def uniform(self) -> bool:
        return all(len({trajectory.reward for trajectory in seat}) == 1 for seat in self.by_seat())
