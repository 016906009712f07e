"""Loading Hugging Face checkpoints. Each rank reads only the layers and experts that it holds."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.mismatch import check_tensors
from nvfp4_rl.precision.inventory import Weight, family_name, inventory


def check_huggingface(architecture: Architecture, folder: Path) -> None:
    """Compare names and shapes, from the files' headers alone."""
    with ExitStack() as files:
        _checked_tensors(architecture, folder, files)


@torch.no_grad()
def load_huggingface(model: LanguageModel, folder: Path) -> None:
    architecture = model.blueprint.architecture
    with ExitStack() as files:
        stored, per_expert = _checked_tensors(architecture, folder, files)
        experts = model.local_experts()
        for weight, module in model.holders():
            parts = [stored[name] for name in stored_shapes(weight, architecture, per_expert)]
            if weight.kind != "routed":
                # Megatron keeps each key/value head next to its query heads.
                groups = architecture.kv_heads if len(parts) == 3 else 1
                fused = torch.cat([part[:].unflatten(0, (groups, -1)) for part in parts], 1)
                module.weight.copy_(fused.view(weight.shape))
            elif per_expert:
                count = len(weight.modules)
                for expert, matrix in zip(experts, module.weight, strict=True):
                    matrix.copy_(torch.cat([part[:] for part in parts[expert * count : (expert + 1) * count]]))
            else:
                module.weight.copy_(parts[0][experts.start : experts.stop])


def stored_shapes(weight: Weight, model: Architecture, per_expert: bool) -> dict[str, tuple[int, ...]]:
    """Return the checkpoint's tensors that make up `weight`, in the order in which they are fused."""
    if weight.kind == "routed" and per_expert:
        experts, outputs, inputs = weight.shape
        names = (module.replace(".experts.", f".experts.{e}.") for e in range(experts) for module in weight.modules)
        return {f"{name}.weight": (outputs // len(weight.modules), inputs) for name in names}
    if len(weight.modules) == 3:
        heads = zip(weight.tensors, (model.heads, model.kv_heads, model.kv_heads), strict=True)
        return {name: (count * model.head_size, *weight.shape[1:]) for name, count in heads}
    if weight.kind == "shared":
        return dict.fromkeys(weight.tensors, (weight.shape[1] // len(weight.modules), weight.shape[2]))
    return {family_name(weight, model): weight.shape}


def unfuse(weight: Weight, fused: torch.Tensor, model: Architecture, per_expert: bool) -> dict[str, torch.Tensor]:
    """The inverse of loading. `fused` may have another last dimension, as packed codes and scales do."""
    shapes = stored_shapes(weight, model, per_expert)
    if len(weight.modules) == 3:
        sizes = [shape[0] // model.kv_heads for shape in shapes.values()]
        pieces = [piece.flatten(0, 1) for piece in fused.unflatten(0, (model.kv_heads, -1)).split(sizes, 1)]
    elif weight.kind == "shared" or (weight.kind == "routed" and per_expert):
        pieces = list(fused.flatten(0, -2).chunk(len(shapes)))
    else:
        pieces = [fused]
    return {name: piece.clone() for name, piece in zip(shapes, pieces, strict=True)}


def _checked_tensors(architecture: Architecture, folder: Path, files: ExitStack) -> tuple[dict[str, Any], bool]:
    """Return the stored tensors, and whether each expert has its own."""
    stored = _open_tensors(folder, files)
    per_expert = any(".experts.0." in name for name in stored)
    expected = {
        name: shape
        for weight in inventory(architecture).values()
        for name, shape in stored_shapes(weight, architecture, per_expert).items()
    }
    if architecture.tied_embeddings:
        stored.pop("lm_head.weight", None)  # some writers repeat the embedding under this name
    check_tensors(folder, {name: tuple(part.get_shape()) for name, part in stored.items()}, expected)
    return stored, per_expert


def _open_tensors(folder: Path, files: ExitStack) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            file = files.enter_context(safe_open(path, "pt"))
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or incomplete: {error}.") from None
        names = file.keys()
        if repeated := tensors.keys() & names:
            raise UserError(f"{path} and another file both have {min(repeated)}. Remove the stale one.")
        tensors |= {name: file.get_slice(name) for name in names}
    if not tensors:
        raise UserError(f"{folder} has neither model*.safetensors files nor a Megatron checkpoint.")
    return tensors
