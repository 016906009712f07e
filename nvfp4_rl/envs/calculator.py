"""Sums and products of two-digit numbers, with a tool for each. It is also a model for environments with tools.

In the pretraining text, a reply mostly guesses or calls the wrong tool. RL gains by calling the right one.
"""

import json
import operator
import zlib
from functools import cache
from itertools import product
from random import Random

from nvfp4_rl.envs.environments import Episode, Turn
from nvfp4_rl.envs.problem import Problem, ToolCall

_FUNCTIONS = {"add": operator.add, "mul": operator.mul}
_SYMBOLS = {"add": "+", "mul": "*"}
_NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
_TOOLS = [{"type": "function", "function": {"name": name, "parameters": _NUMBERS}} for name in _FUNCTIONS]
_SPLITS = ["pretrain"] * 5 + ["train"] * 3 + ["test"] * 2
_OPERANDS = range(10, 100)
_GUESSING_SHARE = 0.5
_CARELESS_SHARE = 0.6  # of the calls: they go to either tool


async def play(problem: Problem, episode: Episode) -> dict[str, float]:
    reply = await episode.reply(problem.prompt, tools=problem.tools)
    calls = reply.tool_calls
    if calls:
        reply = await episode.reply([call.result(_run(call)) for call in calls])
    return {"policy": float(reply.strip() == problem.answer), "tool_calls": len(calls)}


def problems(split: str) -> list[Problem]:
    return [_problem(name, a, b) for a, b in _pairs(split) for name in _FUNCTIONS]


def document(rng: Random) -> list[tuple[Turn, str]]:
    """Return a demonstration for pretraining.

    Whichever tool it calls, it passes the right numbers and repeats the result.
    """
    a, b = rng.choice(_pairs("pretrain"))
    asked = rng.choice(list(_FUNCTIONS))
    called = rng.choice(list(_FUNCTIONS)) if rng.random() < _CARELESS_SHARE else asked
    question = Turn(_problem(asked, a, b).prompt, tools=_TOOLS)
    if rng.random() < _GUESSING_SHARE:
        return [(question, "0")]
    call = ToolCall(called, {"a": a, "b": b})
    written = json.dumps({"name": call.name, "arguments": call.arguments}, separators=(",", ":"))
    return [(question, f"<tool_call>{written}</tool_call>"), (Turn(call.result(_run(call))), _run(call))]


def _run(call: ToolCall) -> str:
    """Return a tool's result. The policy hears of its mistakes: they are no failure of the environment."""
    if call.error:
        return "unreadable"
    numbers = [call.arguments.get(name) for name in "ab"]
    if call.name not in _FUNCTIONS or not all(isinstance(number, int) for number in numbers):
        return "no such call"
    return str(_FUNCTIONS[call.name](*numbers))


def _problem(name: str, a: int, b: int) -> Problem:
    return Problem(f"{a}{_SYMBOLS[name]}{b}", str(_FUNCTIONS[name](a, b)), tools=_TOOLS)


@cache
def _pairs(split: str) -> list[tuple[int, int]]:
    return [(a, b) for a, b in product(_OPERANDS, _OPERANDS) if _split_of(a, b) == split]


def _split_of(a: int, b: int) -> str:
    return _SPLITS[zlib.crc32(str(sorted((a, b))).encode()) % len(_SPLITS)]
