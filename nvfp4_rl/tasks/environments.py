"""Episodes. An environment is a generator function that yields turns, is sent replies, and returns rewards:

def ask_twice(problem: Problem, rng: random.Random):
    reply = yield Turn(problem.prompt)
    reply = yield Turn("Are you sure?")
    return {"policy": math_reward(reply, problem.answer)}
"""

import importlib.util
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from random import Random
from typing import Any

from nvfp4_rl.errors import UserError, did_you_mean
from nvfp4_rl.tasks.problems import Message, Problem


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

REWARDS = {"math": "nvfp4_rl:math_reward", "exact": f"{__name__}:exact_reward"}
ENVIRONMENTS = {"nim": "nvfp4_rl.tasks.nim:play"}


def single_turn(problem: Problem, _: Random, reward: Callable[[str, str], float]) -> Episode:
    reply = yield Turn(problem.prompt)
    return {"policy": reward(reply, problem.answer)}


def exact_reward(response: str, answer: str) -> float:
    return float(response.strip() == answer.strip())


def checksum_reward(response: str, answer: str) -> float:
    """For tests of the machinery: a random model meets it half of the time, so every step has a gradient."""
    return float(sum(response.encode()) % 2)


def load_function(name: str, shipped: Mapping[str, str]) -> Callable[..., Any]:
    """Return a shipped function by name, or the one at `package.module:name` or `file.py:name`."""
    source, colon, attribute = shipped.get(name, name).rpartition(":")
    if not colon:
        choices = f"{', '.join(shipped)}, package.module:function or file.py:function"
        raise UserError(f"expected {choices}, not '{name}'.{did_you_mean(name, shipped)}")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else import_module(source)
    except (Exception, SystemExit) as error:  # it is the user's code, and may raise anything
        raise UserError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, attribute, None)):
        raise UserError(f"{source} has no function '{attribute}'.{did_you_mean(attribute, dir(module))}")
    return function


def _import_file(path: Path) -> Any:
    name = f"_nvfp4_rl_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module
