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
    is_suspect: bool = False  # of a crash, so it gets a worker to itself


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


@dataclass(frozen=True)
class Lost:
    """The episode went with its process, and is to be played again. A suspect may have caused that."""

    is_suspect: bool = False


type Call = Score | Begin | Resume | Abandon
# A list has a result for each response. An episode may get a `Failure` or be `Lost` between its calls too.
type Answer = Sequence[Result | Unscored] | Turn | Ending | Failure | Lost
