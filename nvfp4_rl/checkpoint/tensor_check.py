"""Comparing a checkpoint's tensors with those that the model needs."""

from collections.abc import Mapping
from pathlib import Path

from nvfp4_rl.errors import UserError

Shapes = Mapping[str, tuple[int, ...]]


def check_tensors(folder: Path, stored: Shapes, expected: Shapes) -> None:
    problems = {
        "missing": [name for name in expected if name not in stored],
        "unexpected": [name for name in stored if name not in expected],
        "misshapen": [
            f"{name} is {list(stored[name])} instead of {list(shape)}"
            for name, shape in expected.items()
            if stored.get(name, shape) != shape
        ],
    }
    lines = []
    for kind, names in problems.items():
        if names:
            shown = [*names[:5], "..."] if len(names) > 5 else names
            lines.append(f"\n  {len(names)} {kind}: {', '.join(shown)}")
    if lines:
        raise UserError(f"{folder} does not fit the model's config. Its tensors:{''.join(lines)}")
