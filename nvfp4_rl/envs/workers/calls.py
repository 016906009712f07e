"""What a sampler asks of a worker, and what may come back."""

from collections.abc import Sequence
from dataclasses import dataclass

from nvfp4_rl.envs.conventions import Response, RewardContext
from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.problem import Problem, Reply
from nvfp4_rl.envs.results import Result, Unscored
from nvfp4_rl.envs.scoring import Scoring


@dataclass(frozen=True)
class Score:
    scoring: Scoring
    problem: Problem
    responses: list[Response]
    context: RewardContext
    seed: str = ""


@dataclass(frozen=True)
class Begin:
    episode: int
    scoring: Scoring
    problem: Problem
    seed: str


@dataclass(frozen=True)
class Resume:
    episode: int
    reply: Reply
    seed: str


@dataclass(frozen=True)
class Abandon:
    episode: int


@dataclass(frozen=True)
class Failure:
    cause: str


class Lost:
    """The episode went with its process, through no fault of its own."""


@dataclass(frozen=True)
class Comparison:
    """A worker's request to its sampler's math graders. A grader for each worker would take minutes to start."""

    label: str
    value: str


type Call = Score | Begin | Resume | Abandon
# A list has a result for each response, or one for an episode that has ended.
type Answer = Sequence[Result | Unscored] | Turn | Failure | Lost
