"""The tasks that need no file."""

from collections.abc import Sequence
from random import Random
from typing import Protocol

from nvfp4_rl.config.data import GENERATED
from nvfp4_rl.envs import arithmetic, calculator, comparison, nim, series, word_problems
from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.problem import Problem


class Generator(Protocol):
    def problems(self, split: str) -> list[Problem]: ...

    def document(self, rng: Random) -> Sequence[tuple[str | Turn, str]]:
        """Return the prompts and replies of one pretraining sequence."""


_IN_ORDER = (arithmetic.ADDITION, arithmetic.MULTIPLICATION, nim, calculator, comparison, series, word_problems)
GENERATORS: dict[str, Generator] = dict(zip(GENERATED, _IN_ORDER, strict=True))
