"""Generated sums and products, least significant digit first, so 48 + 75 = 123 is `84+57=321`.

Most pretraining answers drop their carries. They are as well-formed as the right ones, so RL gains only by
choosing the right procedure.
"""

import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from random import Random
from typing import Literal

from nvfp4_rl.envs.problem import Problem

_CARELESS_SHARE = 0.7
_SPLITS = ["pretrain"] * 5 + ["train"] * 3 + ["test"] * 2


@dataclass
class Arithmetic:
    """Each column of `a` meets the same column of `b`, or in a product the only digit of `b`."""

    symbol: Literal["+", "*"]
    a_digits: int
    b_digits: int

    def problems(self, split: str) -> list[Problem]:
        return [Problem(self._question(a, b), self._answer(a, b, carry=True)) for a, b in self._pairs[split]]

    def document(self, rng: Random) -> list[tuple[str, str]]:
        a, b = rng.choice(self._pairs["pretrain"])
        return [(self._question(a, b), self._answer(a, b, carry=rng.random() >= _CARELESS_SHARE))]

    @cached_property
    def _pairs(self) -> dict[str, list[tuple[int, int]]]:
        pairs = defaultdict(list)
        for pair in product(range(10**self.a_digits), range(10**self.b_digits)):
            pairs[split_of(*pair)].append(pair)
        return pairs

    def _question(self, a: int, b: int) -> str:
        return f"{_digits(a, self.a_digits)}{self.symbol}{_digits(b, self.b_digits)}="

    def _answer(self, a: int, b: int, carry: bool) -> str:
        total = 0
        for place in (10**column for column in range(self.a_digits)):
            column = a // place % 10 + b // place % 10 if self.symbol == "+" else a // place % 10 * b
            total += place * (column if carry else column % 10)
        return _digits(total, self.a_digits + 1)


ADDITION = Arithmetic("+", 2, 2)
MULTIPLICATION = Arithmetic("*", 3, 1)


def split_of(a: int, b: int) -> str:
    """Return the split of a pair of numbers. Both orders of a pair fall in the same split."""
    return _SPLITS[zlib.crc32(str(sorted([a, b])).encode()) % len(_SPLITS)]


def _digits(number: int, count: int) -> str:
    return f"{number:0{count}}"[::-1]
