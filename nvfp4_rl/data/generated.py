"""The tasks that need no file."""

from collections.abc import Sequence
from random import Random
from typing import Protocol

from nvfp4_rl.config.data import GENERATED
from nvfp4_rl.envs import arithmetic, calculator, comparison, nim, series
from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.problem import Problem


class Generator(Protocol):
    def problems(self, split: str) -> list[Problem]: ...

    def document(self, rng: Random) -> Sequence[tuple[str | Turn, str]]:
        """Return the prompts and replies of one pretraining sequence."""


GENERATORS: dict[str, Generator] = dict(
    zip(GENERATED, (arithmetic.ADDITION, arithmetic.MULTIPLICATION, nim, calculator, comparison, series), strict=True)
)
