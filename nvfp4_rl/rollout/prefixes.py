"""Telling, without their tokens, which sequences begin alike. The trainer computes such a beginning once."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np

_FEWEST_TOKENS = 256  # fewer would save too little


class Prefix(NamedTuple):
    length: int
    digest: str


def prefix_of(
    tokens: Sequence[int] | np.ndarray, first_loss: int, routes: Sequence[np.ndarray] | np.ndarray | None
) -> Prefix | None:
    """Return the part before the token that predicts the first one with a loss. Routes to replay must agree too."""
    if (length := first_loss - 1) < _FEWEST_TOKENS:
        return None
    digest = sha256(np.asarray(tokens[:length], np.int32).tobytes())
    if routes is not None:
        digest.update(np.asarray(routes[:length], np.int16).tobytes())
    return Prefix(length, digest.hexdigest()[:32])
