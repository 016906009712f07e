"""Which of a model's named modules a selector picks."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from fractions import Fraction

from nvfp4_rl.config.precision import LAYER_RANGE, Selector
from nvfp4_rl.errors import UserError

_LAYER = re.compile(r"\.layers\.(\d+)\.")


def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def select(selector: Selector, aliases: Mapping[str, Collection[str]], layer_count: int) -> set[str]:
    """Return the chosen keys of `aliases`, whose values are further names that a pattern may match."""
    names = set(aliases)
    if selector.layers is not None:
        layers = parse_layers(selector.layers, layer_count)
        names = {name for name in names if layer_of(name) in layers}
    if selector.match is None:
        return names
    pattern = _compile(selector.match)
    if chosen := {name for name in names if any(map(pattern.fullmatch, (name, *aliases[name])))}:
        return chosen
    near = get_close_matches(selector.match.replace("*", ""), sorted(names), n=3, cutoff=0)
    raise UserError(f"'{selector}' matches nothing. The nearest names are {', '.join(near)}.")


def parse_layers(text: str, count: int) -> set[int]:
    layers: set[int] = set()
    for part in map(str.strip, text.split(",")):
        found = LAYER_RANGE.fullmatch(part)
        assert found, "the recipe's schema has checked the form"
        if found["end"]:
            amount = Fraction(found["amount"])
            size = max(int(amount * count / 100), amount > 0) if found["percent"] else int(amount)
            chosen = range(size) if found["end"] == "first" else range(count - size, count)
        else:
            chosen = range(int(found["low"]), int(found["high"] or found["low"]) + 1)
        if not chosen or chosen[0] < 0 or chosen[-1] >= count:
            raise UserError(f"'{part}' does not name layers of this model, which has layers 0-{count - 1}.")
        layers.update(chosen)
    return layers


def _compile(pattern: str) -> re.Pattern[str]:
    """Numbers match whole, so that `*layers.1*` leaves layer 10 alone."""

    def translate(token: str) -> str:
        if token.isdigit():
            return rf"(?<!\d){token}(?!\d)"
        return ".*" if token.startswith("*") else "." if token == "?" else re.escape(token)

    return re.compile("".join(map(translate, re.findall(r"\d+|\*+|.", pattern))) + r"(\..*)?")
