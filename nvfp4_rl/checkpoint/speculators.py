"""A block drafter's folder, in the format of the `speculators` package."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.checkpoint.shards import save_tensors
from nvfp4_rl.checkpoint.tensor_check import check_tensors
from nvfp4_rl.drafters.block_weights import DrafterWeights, by_name
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.block_drafter import DrafterSpec
from nvfp4_rl.families.weight_files import weight_files

_FILES = ("config.json", "model.safetensors")  # those that are written
_UNUSED = "confidence_head."
# Files may hold these without need: they are the policy's, or follow from the others.
_IMPLIED = ("embed_tokens.weight", "lm_head.weight", "verifier_lm_head.weight", "verifier_norm.weight", "t2d", "d2t")


class StoredDrafter(NamedTuple):
    weights: DrafterWeights
    unused: dict[str, Tensor]  # which are written back as they were


def drafter_files(saved: Saved) -> list[str]:
    """Return the names of a checkpoint's, without those of its optimizer."""
    return [name for file in _FILES for name in saved.files(saved.drafter / file)]


def read_drafter(folder: Path, spec: DrafterSpec) -> StoredDrafter:
    try:
        tensors = {name: tensor for file in weight_files(folder) for name, tensor in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"the drafter in {folder} cannot be read: {error}") from None
    unused = {name: tensors.pop(name).clone() for name in list(tensors) if name.startswith(_UNUSED)}
    expected = {f"{part}.weight": (rows, *each.shape[1:]) for each in spec.weights for part, rows in each.source.parts}
    if spec.has_own_head:
        expected["d2t"] = (spec.draft_vocabulary,)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if name in expected or name not in _IMPLIED}
    check_tensors(folder, shapes, expected)

    weights = DrafterWeights.blank(spec)
    for name, runs in _runs(spec, weights.values).items():
        runs.copy_(tensors[name].view_as(runs))
    if not weights.values.isfinite().all():
        raise UserError(f"the drafter in {folder} has weights that are not finite.")
    if spec.has_own_head:
        tokens = weights.tokens.add_(tensors["d2t"].long())
        if tokens.min() < 0 or tokens.max() >= spec.vocabulary or len(tokens.unique()) < len(tokens):
            raise UserError(f"d2t in {folder} must hold offsets that lead to distinct tokens of the policy.")
    return StoredDrafter(weights, unused)


def write_drafter(folder: Path, spec: DrafterSpec, drafter: StoredDrafter) -> None:
    values, tokens = (each.cpu() for each in drafter.weights)
    tensors = {name: runs.flatten(0, 1).clone() for name, runs in _runs(spec, values).items()}
    if spec.has_own_head:
        tensors["d2t"] = tokens - torch.arange(len(tokens))
        tensors["t2d"] = torch.zeros(spec.vocabulary, dtype=torch.bool).index_fill_(0, tokens, True)
    config, model = (folder / name for name in _FILES)
    config.write_text(json.dumps(spec.config, indent=2))
    save_tensors(tensors | drafter.unused, model)


def _runs(spec: DrafterSpec, values: Tensor) -> dict[str, Tensor]:
    """Return where each of the files' tensors lies in our fused weights, as a view `[runs, rows, ...]`."""
    fused = by_name(spec, values)
    views: dict[str, Tensor] = {}
    for weight in spec.weights:
        parts, runs = weight.source.parts, weight.source.runs
        pieces = fused[weight.name].unflatten(0, (runs, -1)).split([rows // runs for _, rows in parts], 1)
        views |= {f"{part}.weight": piece for (part, _), piece in zip(parts, pieces, strict=True)}
    return views
