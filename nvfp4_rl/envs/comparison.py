"""Which of two numbers is the larger, as a sentence to finish.

A split has both orders of each of its pairs. So a policy that names one of the two without comparing them is right
half of the time, and anything above that is no gain of format.
"""

from functools import cache
from itertools import permutations
from random import Random

from nvfp4_rl.envs.arithmetic import split_of
from nvfp4_rl.envs.problem import Problem


@cache
def problems(split: str) -> list[Problem]:
    pairs = [(a, b) for a, b in permutations(range(10, 100), 2) if split_of(a, b) == split]
    return [Problem(f"Of {a} and {b}, the larger is ", str(max(a, b))) for a, b in pairs]


def document(rng: Random) -> list[tuple[str, str]]:
    problem = rng.choice(problems("pretrain"))
    return [(str(problem.prompt), problem.answer)]
