"""The endless, seeded order in which a run meets its data."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np


def shuffled_place(number: int, size: int, seed: int) -> int:
    """Return the `number`-th item's place, when `size` items are shuffled anew for each epoch."""
    epoch, place = divmod(number, size)
    return int(_permutation(size, seed, epoch)[place])


@lru_cache(maxsize=64)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Interleaving:
    """Takes from several sets in turn, so that any stretch has each in proportion to its weight."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = weights
        self._taken = [0] * len(weights)
        self._draws: list[tuple[int, int]] = []

    def draw(self, number: int) -> tuple[int, int]:
        """Return the set that the `number`-th item is from, and how many of that set came before it."""
        while len(self._draws) <= number:
            index = min(range(len(self._weights)), key=lambda i: (self._taken[i] + 0.5) / self._weights[i])
            self._draws.append((index, self._taken[index]))
            self._taken[index] += 1
        return self._draws[number]
