"""Which of a model's named modules a selector picks."""

import re
from difflib import get_close_matches
from fractions import Fraction

from nvfp4_rl.config.precision import LAYER_RANGE, Selector
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.families.weights import weights_of


def select_weights(selector: Selector, spec: ModelSpec) -> list[Weight]:
    """Return the selected parameters. One that is fused must be selected whole."""
    weights = list(weights_of(spec).values())
    if selector.layers is not None:
        layers = parse_layers(selector.layers, len(spec.layers))
        weights = [weight for weight in weights if weight.layer in layers]
    if selector.match is None:
        return weights
    pattern = _compile(selector.match)
    selected = []
    for weight in weights:
        left_out = [
            module for module in weight.modules if not any(map(pattern.fullmatch, _names(weight, module, spec)))
        ]
        if not left_out:
            selected.append(weight)
        elif len(left_out) < len(weight.modules):
            problem = f"splits {weight.label}, which is one fused matrix: it leaves out {min(left_out)}.{weight.role}"
            raise UserError(f"'{selector}' {problem}.")
    if selected:
        return selected
    tensors = sorted(f"{module}.{weight.role}" for weight in weights for module in weight.modules)
    near = get_close_matches(selector.match.replace("*", ""), tensors, n=3, cutoff=0)
    raise UserError(f"'{selector}' matches nothing. The nearest names are {', '.join(near)}.")


def _names(weight: Weight, module: str, spec: ModelSpec) -> list[str]:
    """Return all that a pattern may call one part of a weight: it or the whole, in Qwen's spelling or the family's."""
    tensor = f"{module}.{weight.role}"
    whole = f"{weight.label}.weight" if not weight.is_routed and weight.role == "weight" else weight.label
    names = [tensor, module, weight.label, spec.spelling.of(whole)]
    if not spec.spelling.stacked_experts:
        names += [spec.spelling.of(tensor), spec.spelling.of(tensor).removesuffix(".weight")]
    return names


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
