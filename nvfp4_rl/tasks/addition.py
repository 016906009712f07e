"""The quickstart's task: two-digit addition, least significant digit first, so 48 + 75 = 123 is `84+57=321`.

Most pretraining answers drop their carries. They are as well-formed as the right ones, so RL gains only by
choosing the right procedure.
"""

import zlib
from functools import cache
from random import Random
from typing import Literal

from nvfp4_rl.tasks.problems import Problem

_CARELESS_SHARE = 0.7
_SPLITS = ["pretrain"] * 5 + ["train"] * 3 + ["test"] * 2


def problems(split: Literal["pretrain", "train", "test"]) -> list[Problem]:
    return [Problem(_question(a, b), _digits(a + b, 3)) for a, b in _pairs(split)]


def document(rng: Random) -> list[tuple[str, str]]:
    a, b = rng.choice(_pairs("pretrain"))
    without_carries = (a + b) % 10 + (a // 10 + b // 10) % 10 * 10
    return [(_question(a, b), _digits(without_carries if rng.random() < _CARELESS_SHARE else a + b, 3))]


@cache
def _pairs(split: str) -> list[tuple[int, int]]:
    """`a + b` and `b + a` fall in the same split."""
    every = ((a, b) for a in range(100) for b in range(100))
    return [pair for pair in every if _SPLITS[zlib.crc32(bytes(sorted(pair))) % len(_SPLITS)] == split]


def _question(a: int, b: int) -> str:
    return f"{_digits(a, 2)}+{_digits(b, 2)}="


def _digits(number: int, count: int) -> str:
    return f"{number:0{count}}"[::-1]
