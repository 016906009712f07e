"""Series in which each term is the sum of the two before it, modulo 10,000. The answer is the next 21 terms.

Digits are least significant first. Pretraining answers slip now and then: a sum drops its carries, and the series
goes on from it. One slip loses the reward, so RL must find it among more than a hundred tokens.
"""

from functools import cache
from random import Random

from nvfp4_rl.envs.arithmetic import split_of
from nvfp4_rl.envs.problem import Problem

_DIGITS = 4
_TERMS = 21
_SLIP_SHARE = 0.06
_PROBLEMS = 8000  # of each split


@cache
def problems(split: str) -> list[Problem]:
    rng = Random(split)
    starts = (_start(rng, split) for _ in range(_PROBLEMS))
    return [Problem(*_worked(start, rng, slip_share=0)) for start in starts]


def document(rng: Random) -> list[tuple[str, str]]:
    return [_worked(_start(rng, "pretrain"), rng, _SLIP_SHARE)]


def _start(rng: Random, split: str) -> list[int]:
    """Draw a series' first two terms.

    Short numbers show a new model which digits to add. With random ones, neither term alone says anything.
    """
    digits = rng.randint(2, _DIGITS) if split == "pretrain" else _DIGITS
    while True:
        pair = [rng.randrange(10**digits) for _ in range(2)]
        if split_of(*pair) == split:
            return pair


def _worked(start: list[int], rng: Random, slip_share: float) -> tuple[str, str]:
    terms = list(start)
    for _ in range(_TERMS):
        a, b = terms[-2:]
        terms.append(_without_carries(a, b) if rng.random() < slip_share else (a + b) % 10**_DIGITS)
    written = [f"{term:0{_DIGITS}}"[::-1] for term in terms]
    return ",".join(written[:2]) + ",", ",".join(written[2:])


def _without_carries(a: int, b: int) -> int:
    return sum((a // place + b // place) % 10 * place for place in (10**column for column in range(_DIGITS)))
