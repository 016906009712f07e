"""Comparing a checkpoint's tensors with those that the model needs."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mtp import MTP, head_prefixes
from nvfp4_rl.families.spec import VISION, ModelSpec

Shapes = Mapping[str, tuple[int, ...]]

logger = logging.getLogger(__name__)


def only_the_policys[T](folder: Path, stored: dict[str, T], spec: ModelSpec) -> dict[str, T]:
    """Leave out a head for multi-token prediction and a vision encoder. `carried.py` reads those."""
    if not spec.spelling.head:
        return stored
    layers = [found[1] for name in stored if (found := re.fullmatch(r"(.*layers\.(?:\d+\.)?)eh_proj\.weight", name))]
    others = (MTP, VISION, VISION.removeprefix("model.")) if spec.spelling.head == "mtp" else tuple(layers)
    kept = {name: tensor for name, tensor in stored.items() if not name.startswith(others)}
    carried = carried_prefixes(stored, spec)
    if dropped := [name for name in stored if name not in kept and not name.startswith(carried)]:
        logger.info(f"Passing over {len(dropped)} tensors in {folder}, such as {dropped[0]}. Exports will lack them.")
    return kept


def carried_prefixes(names: Collection[str], spec: ModelSpec) -> tuple[str, ...]:
    """Return how the names begin of the tensors that are no part of the policy, and that its exports keep."""
    return head_prefixes(names, spec) + ((VISION,) if spec.spelling.is_multimodal else ())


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
