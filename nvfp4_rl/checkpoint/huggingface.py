"""Hugging Face checkpoints. Each rank reads only the layers and experts that it holds."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.checkpoint.stored_tensors import open_tensors
from nvfp4_rl.checkpoint.tensor_check import check_tensors, only_the_policys
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.spec import LANGUAGE_MODEL, ModelSpec, Spelling
from nvfp4_rl.families.weight import Published, Weight
from nvfp4_rl.families.weights import weights_of
from nvfp4_rl.model.language_model import LanguageModel

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Naming:
    """How one checkpoint names and cuts its tensors."""

    spelling: Spelling

    @classmethod
    def of(cls, names: Collection[str], published: Spelling) -> "Naming":
        if any(".mlp.experts.gate_up_proj" in name for name in names):  # as transformers holds every family in memory
            renames = published.renames if published.transposed_experts else ()
            return cls(replace(published, renames=renames, stacked_experts=True))
        return cls(replace(published, stacked_experts=not any(".experts.0." in name for name in names)))

    def is_stacked(self, weight: Weight) -> bool:
        return weight.is_routed and self.spelling.stacked_experts

    def shapes(self, weight: Weight) -> dict[str, tuple[int, ...]]:
        """Return the tensors that make up `weight`, in the order in which they are fused."""
        if self.is_stacked(weight):
            experts, *sizes = weight.shape
            return {self.spelling.of(weight.label): (experts, *sizes[:: -1 if self.spelling.transposed_experts else 1])}
        count = weight.shape[0] if weight.is_routed else 1
        return {name: shape for expert in range(count) for name, shape in self.parts(weight, expert).items()}

    def parts(self, weight: Weight, expert: int = 0) -> dict[str, tuple[int, ...]]:
        """The same for one matrix of `weight`."""
        columns = weight.shape[2:] if weight.has_expert_axis else weight.shape[1:]
        columns = (1, *columns) if weight.source.is_convolution else columns
        shapes = {}
        for module, rows in weight.source.parts:
            numbered = module.replace(".experts.", f".experts.{expert}.")
            shapes[self.spelling.of(f"{numbered}.{weight.role}")] = (rows, *columns)
        return shapes

    def split(self, weight: Weight, fused: Tensor) -> dict[str, Tensor]:
        """The inverse of loading. `fused` may have another last dimension, as packed codes and scales do."""
        if self.is_stacked(weight):
            pieces = [_transposed(weight.source, fused) if self.spelling.transposed_experts else fused]
        elif not weight.has_expert_axis:
            pieces = _unfuse(weight.source, fused[:, None] if weight.source.is_convolution else fused)
        else:
            matrices = fused.reshape(*weight.shape[:2], -1) if weight.is_stacked else fused
            pieces = [piece for matrix in matrices for piece in _unfuse(weight.source, matrix)]
        return {
            name: piece.clone(memory_format=torch.contiguous_format)
            for name, piece in zip(self.shapes(weight), pieces, strict=True)
        }


def check_huggingface(spec: ModelSpec, folder: Path) -> None:
    """Compare names and shapes, which the files' headers give."""
    with ExitStack() as files:
        _checked_tensors(spec, folder, files)


@torch.no_grad()
def load_huggingface(model: LanguageModel, folder: Path) -> None:
    with ExitStack() as files:
        stored, naming = _checked_tensors(model.blueprint.spec, folder, files)
        for weight, module in model.named_weights():
            read_into(module.weight, weight, model.local_experts(), stored, naming)


@contextmanager
def huggingface_reader(folder: Path, spec: ModelSpec) -> Iterator[Callable[[Weight], Tensor]]:
    """Give a function that reads one whole parameter. No model is needed."""
    with ExitStack() as files:
        stored, naming = _checked_tensors(spec, folder, files)

        def read(weight: Weight) -> Tensor:
            whole = torch.empty(weight.shape, dtype=torch.float32 if weight.is_fixed else torch.bfloat16)
            read_into(whole, weight, range(spec.ffn.experts), stored, naming)
            return whole

        yield read


def read_into(target: Tensor, weight: Weight, experts: range, stored: dict[str, Any], naming: Naming) -> None:
    def matrix(expert: int = 0) -> Tensor:
        return _fuse(weight.source, [stored[name][:] for name in naming.parts(weight, expert)])

    if naming.is_stacked(weight):
        (name,) = naming.shapes(weight)
        stack = stored[name][experts.start : experts.stop]
        target.copy_(_untransposed(weight.source, stack) if naming.spelling.transposed_experts else stack)
    elif weight.is_routed:
        for expert, own in zip(experts, target, strict=True):
            own.copy_(matrix(expert))
    else:
        target.copy_(matrix().view(weight.shape))


def _fuse(source: Published, parts: Sequence[Tensor]) -> Tensor:
    fused = torch.cat([part.unflatten(0, (source.runs, -1)) for part in parts], 1).flatten(0, 1)
    return fused[_order(source)] if source.order else fused


def _unfuse(source: Published, fused: Tensor) -> list[Tensor]:
    fused = fused[_order(source).argsort()] if source.order else fused
    sizes = [rows // source.runs for _, rows in source.parts]
    return [piece.flatten(0, 1) for piece in fused.unflatten(0, (source.runs, -1)).split(sizes, 1)]


def _order(source: Published) -> Tensor:
    return torch.cat([torch.arange(rows.start, rows.stop) for rows in source.order])


def _transposed(source: Published, stack: Tensor) -> Tensor:
    """Put the outputs last, with those of the parts in turn. A bias has no other axis."""
    return stack.movedim(1, -1).unflatten(-1, (len(source.parts), -1)).mT.flatten(-2)


def _untransposed(source: Published, stack: Tensor) -> Tensor:
    return stack.unflatten(-1, (-1, len(source.parts))).mT.flatten(-2).movedim(-1, 1)


def _checked_tensors(spec: ModelSpec, folder: Path, files: ExitStack) -> tuple[dict[str, Any], Naming]:
    stored = open_tensors(folder, files)
    stored = _under_the_usual_prefix(only_the_policys(folder, stored, spec), spec.spelling)
    embedding = spec.spelling.of(_EMBEDDING)
    # Older writers store the rotary frequencies. transformers, too, takes them from the config.
    stored = {name: tensor for name, tensor in stored.items() if not name.endswith(".rotary_emb.inv_freq")}
    naming = Naming.of(stored, spec.spelling)
    expected = {name: shape for weight in weights_of(spec).values() for name, shape in naming.shapes(weight).items()}
    head: Any = None
    if spec.tied_embeddings and _HEAD in stored:  # writers store a tied matrix under either name, or both
        head = stored.pop(_HEAD)
        stored.setdefault(embedding, head)
    check_tensors(folder, {name: tuple(part.get_shape()) for name, part in stored.items()}, expected)
    if head not in (None, stored[embedding]) and not torch.equal(head[:], stored[embedding][:]):
        raise UserError(
            f"{folder} has an lm_head.weight that differs from its embedding, and its config ties the two. "
            "Set model.config.tie_word_embeddings=false."
        )
    return stored, naming


def _under_the_usual_prefix(stored: dict[str, Any], spelling: Spelling) -> dict[str, Any]:
    """transformers' classes without a head, or without images, leave out a part of each name, or add one."""
    prefixes = ("model.", LANGUAGE_MODEL, "", LANGUAGE_MODEL.removeprefix("model."))
    found = next((each for each in prefixes if each + _EMBEDDING.removeprefix("model.") in stored), None)
    usual = spelling.of("model.")
    if found is None or found == usual:
        return stored
    return {name if name == _HEAD else usual + name.removeprefix(found): each for name, each in stored.items()}
