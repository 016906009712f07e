"""Episodes. An environment is a generator function that yields turns, is sent replies, and returns rewards:

def ask_twice(problem: Problem, rng: random.Random):
    reply = yield Turn(problem.prompt)
    reply = yield Turn("Are you sure?")
    return {"policy": math_reward(reply, problem.answer)}
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from random import Random

from nvfp4_rl.envs.problem import Message, Problem


@dataclass(frozen=True)
class Turn:
    """Asks the policy for a reply.

    Attributes:
        messages: what the seat sees that it has not seen yet. A string is a message from the user.
        seat: who replies. Each seat has its own conversation and its own reward.
    """

    messages: str | Sequence[Message]
    seat: str = "policy"


Episode = Generator[Turn, str, Mapping[str, float]]
Environment = Callable[[Problem, Random], Episode]


def single_turn(problem: Problem, _: Random, reward: Callable[[str, str], float]) -> Episode:
    reply = yield Turn(problem.prompt)
    return {"policy": reward(reply, problem.answer)}


def exact_reward(response: str, answer: str) -> float:
    return float(response.strip() == answer.strip())


def checksum_reward(response: str, answer: str) -> float:
    """For tests of the machinery: a random model meets it half of the time, so every step has a gradient."""
    return float(sum(response.encode()) % 2)
