"""An adapter as PEFT's files, with a pair of factors for each expert's gate, up and down projection."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from nvfp4_rl.checkpoint.huggingface import Naming
from nvfp4_rl.checkpoint.shards import save_tensors
from nvfp4_rl.config.recipe import Lora
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.adapters import Factors, adapters_of
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.families.weight_files import ADAPTER_CONFIG
from nvfp4_rl.families.weights import weights_of


def check_expressible(spec: ModelSpec, adapters: Mapping[str, Factors]) -> None:
    if not adapters:
        raise UserError("this checkpoint holds whole weights, and no adapter. Use --format bf16.")
    if spec.spelling.stacked_experts:
        raise UserError("this family stores its experts stacked, so PEFT has no names for them. Use --format bf16.")


def write_peft(
    read: Callable[[str, Factors], list[Tensor]],
    folder: Path,
    spec: ModelSpec,
    adapters: Mapping[str, Factors],
    lora: Lora,
    base: str | None,
    revision: str | None,
) -> None:
    """PEFT adapts every module whose name ends in a target, so those that were frozen get factors of 0."""
    weights = weights_of(spec)
    naming = Naming(spec.spelling)
    targets = _targets(naming, weights, adapters)
    tensors = {}
    for name, factors in adapters_of(spec, lora).items():
        if targets.isdisjoint(_endings(naming, weights[name])):
            continue
        zeros = (torch.zeros(shape, dtype=torch.bfloat16) for shape in factors.shapes.values())
        pair = read(name, factors) if name in adapters else zeros
        for module, (a, b) in _by_module(naming, weights[name], *pair).items():
            tensors[f"base_model.model.{module}.lora_A.weight"] = a
            tensors[f"base_model.model.{module}.lora_B.weight"] = b
    save_tensors(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "lora_dropout": 0.0,
        "target_modules": sorted(targets),
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _targets(naming: Naming, weights: Mapping[str, Weight], adapters: Mapping[str, Factors]) -> set[str]:
    """PEFT's converter for fused experts loses their factors unless it has those of all three projections."""
    trained = {ending for name in adapters for ending in _endings(naming, weights[name])}
    of_experts = {ending for each in weights.values() if each.is_routed for ending in _endings(naming, each)}
    return trained | of_experts if trained & of_experts else trained


def _endings(naming: Naming, weight: Weight) -> list[str]:
    return [name.split(".")[-2] for name in naming.parts(weight)]


def _by_module(naming: Naming, weight: Weight, a: Tensor, b: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """The modules that we fuse into one weight each get a copy of A, as do the experts that share a factor."""
    experts = max(len(a), len(b))
    pieces_of_b = naming.split(weight, b[0] if not weight.is_stacked else b.expand(experts, -1, -1))
    copies_of_a = a.expand(experts, -1, -1).repeat_interleave(len(weight.modules), 0)
    return {
        name.removesuffix(".weight"): (own_a.clone(), own_b)
        for own_a, (name, own_b) in zip(copies_of_a, pieces_of_b.items(), strict=True)
    }
