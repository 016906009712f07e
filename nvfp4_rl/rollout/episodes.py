"""What samplers are asked to play, and what they bring back."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.engine.requests import Completion, KeptSets
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.envs.results import Result
from nvfp4_rl.rollout.prefixes import Prefix, prefix_of


@dataclass(frozen=True)
class Assignment:
    """One problem, to be played several times. `seed` and `number` decide all that is random in it."""

    number: int
    problem: Problem
    samples: int
    temperature: float
    seed: int
    evaluating: bool = False
    origin: SetSpec = field(default_factory=SetSpec)
    step: int = 0  # those that were done when it started
    shard: range | None = None  # the samples that one sampler plays, if not all
    max_tokens: int | None = None  # of one reply, in place of the run's
    keeps_replies: bool = False  # as an evaluation does
    has_training_rules: bool = False  # even if it is `evaluating`

    @property
    def to_play(self) -> range:
        return self.shard or range(self.samples)

    @property
    def key(self) -> tuple[bool, str, int]:
        """The same for all of its shards, and for no other assignment in flight."""
        return self.evaluating, self.origin.name, self.number


@dataclass
class Segment:
    """One context of a seat, which only grew: what it saw, and among that the tokens that the policy chose."""

    tokens: list[int] = field(default_factory=list)
    loss_positions: list[int] = field(default_factory=list)  # the places in `tokens` that the policy chose
    logprobs: list[float] = field(default_factory=list)  # for each of those
    versions: list[int] = field(default_factory=list)  # for each of those
    routes: list[np.ndarray] = field(default_factory=list)
    kept: KeptSets = field(default_factory=KeptSets)  # with top-k or top-p, for each of the `loss_positions`
    prefix: Prefix | None = None

    def add(self, completion: Completion) -> None:
        if not self.tokens:
            self.prefix = prefix_of(completion.tokens, len(completion.request.prompt), completion.routes)
        self.loss_positions += range(len(completion.request.prompt), len(completion.tokens))
        self.logprobs += completion.logprobs
        self.versions += completion.versions
        self.routes += completion.routes[len(self.routes) :]
        self.kept.extend(completion.kept)
        self.tokens = completion.tokens


@dataclass
class Payload:
    """The bulk of a trajectory. Only its owner rank has it."""

    segments: list[Segment] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)  # if kept: as its reward or environment got them
    texts: dict[str, str] = field(default_factory=dict)  # the fields of its result that are no numbers


class SegmentHeader(NamedTuple):
    length: int
    loss_tokens: int
    prefix: Prefix | None = None


@dataclass
class Trajectory:
    """One seat's side of one episode: the header that every rank has, from which all take the same decisions.

    Its segments share one reward, and one advantage.
    """

    seat: str
    sample: int = 0  # the episode's number in its group
    segments: list[SegmentHeader] = field(default_factory=list)
    versions: Counter[int] = field(default_factory=Counter)  # how many tokens each version of the weights chose
    logprob: float = 0.0  # summed over those tokens
    longest_reply: int = 0
    truncated: bool = False
    prefilled: int = 0
    passes: int = 0  # of the sampler that drew its tokens
    reward: float = math.nan
    opened: bool = True  # whether it had the episode's first turn
    fields: dict[str, float] = field(default_factory=dict)  # the numbers that the episode returned beside its rewards
    owner: int | None = None  # the rank with its payload, or None if every rank has that

    @property
    def key(self) -> tuple[int, str]:
        """Its name within its group."""
        return self.sample, self.seat

    @property
    def loss_tokens(self) -> int:
        return self.versions.total()


@dataclass
class Recording:
    """A trajectory while it is played."""

    trajectory: Trajectory
    payload: Payload = field(default_factory=Payload)

    def add(self, completion: Completion) -> None:
        """Record a reply in the longest segment that its prompt goes on from, or else in a new one."""
        header = self.trajectory
        segments = self.payload.segments
        prompt = completion.request.prompt
        earlier = [each for each in segments if prompt[: len(each.tokens)] == each.tokens]
        if not earlier:
            segments.append(Segment())
        max(earlier, key=lambda each: len(each.tokens), default=segments[-1]).add(completion)
        header.segments = [SegmentHeader(len(each.tokens), len(each.loss_positions), each.prefix) for each in segments]
        header.versions.update(completion.versions)
        header.logprob += math.fsum(completion.logprobs)
        header.passes += completion.passes
        header.prefilled += completion.prefilled
        header.longest_reply = max(header.longest_reply, len(completion.logprobs))

    def reward(self, result: Result) -> None:
        self.trajectory.reward = result.rewards[self.trajectory.seat]
        self.trajectory.fields = {name: each for name, each in result.fields.items() if not isinstance(each, str)}
        self.payload.texts = {name: each for name, each in result.fields.items() if isinstance(each, str)}


@dataclass(frozen=True)
class FailedEpisode:
    cause: str
    trajectories: list[Trajectory]  # as far as they got
    is_error: bool = True  # or else no reward applied to it


@dataclass
class Group:
    """The episodes of one assignment."""

    assignment: Assignment
    trajectories: list[Trajectory]
    failures: list[FailedEpisode] = field(default_factory=list)
    payloads: dict[tuple[int, str], Payload] = field(default_factory=dict)  # this rank's, by `Trajectory.key`

    def add(self, played: Collection[Recording], failure: str | None = None, is_error: bool = True) -> None:
        """Add an episode's seats. Those of one with a `failure` are not trained on."""
        trajectories = [each.trajectory for each in played]
        self.payloads |= {each.trajectory.key: each.payload for each in played}
        if failure:
            self.failures.append(FailedEpisode(failure, trajectories, is_error))
        else:
            self.trajectories += trajectories

    @property
    def with_failed(self) -> list[Trajectory]:
        return self.trajectories + [trajectory for failure in self.failures for trajectory in failure.trajectories]

    @property
    def prefilled(self) -> int:
        return sum(trajectory.prefilled for trajectory in self.with_failed)

    def by_seat(self) -> list[list[Trajectory]]:
        seats = dict.fromkeys(trajectory.seat for trajectory in self.trajectories)
        return [[trajectory for trajectory in self.trajectories if trajectory.seat == seat] for seat in seats]

    @property
    def uniform(self) -> bool:
        return all(len({trajectory.reward for trajectory in seat}) == 1 for seat in self.by_seat())
