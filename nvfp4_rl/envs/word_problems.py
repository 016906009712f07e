"""Word problems of one to four steps, for pretrained models that are too small for GSM8K.

Someone has a number of things, which a few events change. The label is a worked solution in GSM8K's form.
"""

import zlib
from collections.abc import Callable
from functools import cache
from random import Random
from typing import NamedTuple

from nvfp4_rl.envs.problem import Problem

_SPLITS = ["pretrain"] * 2 + ["train"] * 7 + ["test"]
_PROBLEMS = {"pretrain": 8000, "train": 20_000, "test": 1000}
_EVENTS = (1, 1, 2, 2, 2, 3, 3, 4)
_LARGEST = 99
_DISTRACTED_SHARE = 0.2

_OWNERS = {
    "baker": ("cookies", "muffins", "pies", "rolls"),
    "farmer": ("apples", "eggs", "pumpkins", "carrots"),
    "teacher": ("pencils", "books", "stickers", "crayons"),
    "florist": ("roses", "tulips", "vases", "lilies"),
    "boy": ("marbles", "cards", "balloons", "coins"),
    "girl": ("shells", "stamps", "beads", "ribbons"),
    "shopkeeper": ("hats", "candles", "toys", "mugs"),
    "cook": ("onions", "tomatoes", "lemons", "potatoes"),
}
_OPENINGS = (
    "A {owner} has {n} {things}.",
    "A {owner} starts the day with {n} {things}.",
    "There are {n} {things} in a {owner}'s box.",
)
_DISTRACTIONS = ("The {owner} lives {n} miles from town.", "The {owner}'s dog is {n} years old.")
_QUESTIONS = (
    "How many {things} does the {owner} have now?",
    "How many {things} does the {owner} have in the end?",
    "How many {things} does the {owner} end up with?",
)


class _Event(NamedTuple):
    wordings: tuple[str, ...]
    formula: str  # of the count before it, and its own numbers
    result: Callable[[int, int, int], float]


_GAIN = _Event(
    (
        "The {owner} buys {a} more {things}.",
        "A friend gives the {owner} {a} more {things}.",
        "The {owner} finds {a} more {things}.",
        "Then {a} more {things} are delivered.",
    ),
    "{count} + {a}",
    lambda count, a, _: count + a,
)
_LOSS = _Event(
    (
        "The {owner} sells {a} of the {things}.",
        "The {owner} gives {a} {things} to a friend.",
        "The {owner} loses {a} {things}.",
        "A neighbor takes {a} of the {things}.",
    ),
    "{count} - {a}",
    lambda count, a, _: count - a,
)
_PACKS = _Event(
    ("The {owner} buys {b} bags with {a} {things} in each.", "Each of {b} friends gives the {owner} {a} {things}."),
    "{count} + {b} * {a}",
    lambda count, a, b: count + b * a,
)
_DOUBLING = _Event(("The {owner} doubles the number of {things}.",), "{count} * 2", lambda count, *_: count * 2)
_HALVING = _Event(("The {owner} gives away half of the {things}.",), "{count} / 2", lambda count, *_: count / 2)
_KINDS = [_GAIN] * 4 + [_LOSS] * 4 + [_PACKS, _DOUBLING, _HALVING]


@cache
def problems(split: str) -> list[Problem]:
    """Return a split's problems. No two splits share a calculation, in whatever words."""
    rng = Random(f"word problems {split}")
    found: dict[str, str] = {}
    while len(found) < _PROBLEMS[split]:
        question, solution, calculation = _story(rng)
        if _SPLITS[zlib.crc32(calculation.encode()) % len(_SPLITS)] == split:
            found[question] = solution
    return [Problem(question, solution) for question, solution in found.items()]


def document(rng: Random) -> list[tuple[str, str]]:
    problem = rng.choice(problems("pretrain"))
    return [(str(problem.prompt), problem.answer)]


def _story(rng: Random) -> tuple[str, str, str]:
    """Return a question, its worked solution, and the bare calculation."""
    owner = rng.choice(list(_OWNERS))
    words = {"owner": owner, "things": rng.choice(_OWNERS[owner])}
    count = rng.randint(3, 30)
    sentences = [rng.choice(_OPENINGS).format(n=count, **words)]
    lines = [f"Let us follow the number of {words['things']} step by step.", *sentences]
    equations = []
    for _ in range(rng.choice(_EVENTS)):
        sentence, equation, count = _event(rng, count, words)
        sentences.append(sentence)
        equations.append(equation)
        lines.append(f"{sentence} That makes {equation} {words['things']}.")
    if rng.random() < _DISTRACTED_SHARE:
        distraction = rng.choice(_DISTRACTIONS).format(n=rng.randint(2, 12), **words)
        sentences.insert(rng.randint(1, len(sentences)), distraction)
    sentences.append(rng.choice(_QUESTIONS).format(**words))
    lines += [f"So the {owner} has {count} {words['things']} in the end.", f"#### {count}"]
    return " ".join(sentences), "\n".join(lines), ", ".join(equations)


def _event(rng: Random, count: int, words: dict[str, str]) -> tuple[str, str, int]:
    """Return its sentence, its equation, and the count after it, which is whole and more than 1."""
    while True:
        event = rng.choice(_KINDS)
        numbers = {"count": count, "a": rng.randint(2, 6 if event is _PACKS else 12), "b": rng.randint(2, 4)}
        result = event.result(*numbers.values())
        if result == int(result) and 1 < result <= _LARGEST:
            equation = f"{event.formula.format(**numbers)} = {int(result)}"
            return rng.choice(event.wordings).format(**numbers, **words), equation, int(result)
