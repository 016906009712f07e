"""`nvfp4-rl sensitivity`: from measured harm to a ranking and an override file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from nvfp4_rl.families.weights import Weight


def choose(harms: Mapping[Weight, float], budget: float, whole_layers: bool) -> list[Weight]:
    """Return what to keep in BF16. The most harm per parameter comes first, since it is the cheapest to remove."""
    units = defaultdict(list)
    for weight in harms:
        units[weight.layer if whole_layers else weight.name].append(weight)
    room = round(budget * _size(harms))
    kept = []
    for unit in sorted(units.values(), key=lambda unit: -sum(harms[weight] for weight in unit) / _size(unit)):
        if _size(unit) <= room:
            room -= _size(unit)
            kept += unit
    return kept


def show_and_write(harms: Mapping[Weight, float], budget: float, whole_layers: bool, output: Path) -> None:
    kept = choose(harms, budget, whole_layers)
    total = sum(harms.values()) or 1.0
    width = max(len(weight.label) for weight in harms)
    print(f"{'Projection, by harm per parameter':<{width}}  {'KL':>9}  Share")
    for weight in choose(harms, 1.0, whole_layers):
        mark = "  bf16" if weight in kept else ""
        print(f"{weight.label:<{width}}  {harms[weight]:9.2e}  {harms[weight] / total:5.1%}{mark}")

    size = _size(kept) / _size(harms)
    removed = sum(harms[weight] for weight in kept) / total
    summary = f"{size:.1%} of the routed experts' parameters in BF16 remove an estimated {removed:.0%} of the KL."
    lines = [f"    - {{match: {weight.label}, format: bf16}}" for weight in kept]
    header = ["# From `nvfp4-rl sensitivity`, most sensitive first.", f"# {summary}", "precision:"]
    output.write_text("\n".join([*header, "  overrides:" if kept else "  overrides: []", *lines, ""]))
    print(f"\n{summary}\nWrote {output}. Use it in a new recipe, with `extends: [YOUR_RECIPE, {output}]`.")


def _size(weights: Iterable[Weight]) -> int:
    return sum(weight.size for weight in weights)
