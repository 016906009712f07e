"""Comparing a checkpoint's tensors with those that the model needs."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mtp import head_layers
from nvfp4_rl.families.spec import ModelSpec

Shapes = Mapping[str, tuple[int, ...]]

logger = logging.getLogger(__name__)


def without_drafting_layers[T](folder: Path, stored: dict[str, T], spec: ModelSpec) -> dict[str, T]:
    """Multi-token prediction is no part of the policy. `mtp.py` reads a head that is stored as its family's are."""
    if not spec.spelling.has_drafting_layers:
        return stored
    layers = tuple(
        found[1] for name in stored if (found := re.fullmatch(r"(.*layers\.(?:\d+\.)?)eh_proj\.weight", name))
    )
    kept = {name: tensor for name, tensor in stored.items() if not name.startswith(layers)}
    head = head_layers(stored, spec)
    if count := sum(name not in kept and not name.startswith(head) for name in stored):
        logger.info(f"Passing over {count} tensors of multi-token prediction in {folder}. Exports will lack them.")
    return kept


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
