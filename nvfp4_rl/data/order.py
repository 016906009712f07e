"""The endless, seeded order in which a run meets its data."""

from functools import lru_cache

import numpy as np


def shuffled_place(number: int, size: int, seed: int) -> int:
    """Return the `number`-th item's place, when `size` items are shuffled anew for each epoch."""
    epoch, place = divmod(number, size)
    return int(_permutation(size, seed, epoch)[place])


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
