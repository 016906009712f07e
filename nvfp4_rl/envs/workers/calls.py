"""What a sampler asks of a worker, and what may come back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nvfp4_rl.envs.conventions import Response, RewardContext
from nvfp4_rl.envs.environments import Access, Turn
from nvfp4_rl.envs.problem import Problem, Reply
from nvfp4_rl.envs.results import Ending, Result, Unscored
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
    access: Access = field(default_factory=Access)


@dataclass(frozen=True)
class Resume:
    episode: int
    reply: Reply
    seed: str


@dataclass(frozen=True)
class Abandon:
    """It gets no answer."""

    episode: int


@dataclass(frozen=True)
class Failure:
    cause: str


class Lost:
    """The episode went with its process, through no fault of its own."""


type Call = Score | Begin | Resume | Abandon
# A list has a result for each response. An episode may get a `Failure` or be `Lost` between its calls too.
type Answer = Sequence[Result | Unscored] | Turn | Ending | Failure | Lost
