"""What a user's program and the ranks of its job send each other, over sockets that no other process has."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.envs.problem import Problem


class Start(NamedTuple):
    recipe: str
    settings: list[str]
    is_for_own_loop: bool


class Call(NamedTuple):
    """Every rank gets it, and answers with a result or with `Failed`."""

    method: str
    arguments: tuple[Any, ...]


class Failed(NamedTuple):
    error: Exception
    is_fatal: bool  # or else all ranks raised it together, and take further calls


class LossQuery(NamedTuple):
    """In the middle of a call, a rank asks for a micro-batch's loss. It gets `LossAnswer`, or None if that failed."""

    logprobs: np.ndarray
    columns: dict[str, np.ndarray]


class LossAnswer(NamedTuple):
    loss: float
    gradient: np.ndarray  # by the log-probabilities


@dataclass(frozen=True)
class ProblemOfSet(Problem):
    """One of the recipe's problems. Its set decides how it is rewarded."""

    origin: SetSpec | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, problem: Problem, origin: SetSpec) -> "ProblemOfSet":
        return cls(**vars(problem), origin=origin)

    @property
    def plain(self) -> Problem:
        values: Mapping[str, Any] = {name: value for name, value in vars(self).items() if name != "origin"}
        return Problem(**values)


def send(connection: Connection, message: object) -> None:
    connection.send_bytes(pickle.dumps(message))  # its own pickler would put each tensor into shared memory
