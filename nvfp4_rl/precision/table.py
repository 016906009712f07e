"""A policy as plain data, and as rows for a person to read."""

from collections import defaultdict
from itertools import groupby
from typing import Any

from nvfp4_rl.precision.plan import PrecisionPlan

COLUMNS = ("Module", "Layers", "Format", "Parameters", "Rule")


def modules(plan: PrecisionPlan) -> list[dict[str, Any]]:
    return [
        {
            "name": c.weight.label,
            "layer": c.weight.layer,
            "format": "fp32" if c.weight.is_fixed else c.format,
            "rule": c.rule,
            "parameters": c.weight.size,
        }
        for c in plan.choices.values()
    ]


def module_rows(modules: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """Fold layers that are treated alike into one row."""
    alike = defaultdict(list)
    for module in modules:
        name = module["name"].removeprefix(f"model.layers.{module['layer']}.")
        alike[name, module["format"], module["rule"]].append(module)
    rows = [
        (name, _ranges([m["layer"] for m in same]), format, f"{sum(m['parameters'] for m in same):,}", rule)
        for (name, format, rule), same in alike.items()
    ]
    return sorted(rows, key=lambda row: row[4] != "not an expert")


def _ranges(layers: list[int]) -> str:
    if layers == [None]:
        return ""
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
