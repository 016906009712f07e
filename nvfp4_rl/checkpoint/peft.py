"""An adapter as PEFT's files, with a pair of factors for each expert's gate, up and down projection."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from nvfp4_rl.checkpoint.adapters import read_factors
from nvfp4_rl.checkpoint.huggingface import Naming
from nvfp4_rl.config.recipe import Lora
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.adapters import Factors
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weights import Weight, weights_of


def check_expressible(spec: ModelSpec, adapters: Mapping[str, Factors]) -> None:
    if not adapters:
        raise UserError("this run trained whole weights, so it has no adapter. Use --format bf16.")
    if spec.spelling.stacked_experts:
        raise UserError("this family stores its experts stacked, so PEFT has no names for them. Use --format bf16.")


def write_peft(
    source: Path, folder: Path, spec: ModelSpec, adapters: Mapping[str, Factors], lora: Lora, base: str | None
) -> None:
    weights = weights_of(spec)
    naming = Naming(spec.spelling)
    tensors = {}
    targets = set()
    for name, factors in adapters.items():
        for module, (a, b) in _by_module(naming, weights[name], *read_factors(source, name, factors)).items():
            tensors[f"base_model.model.{module}.lora_A.weight"] = a
            tensors[f"base_model.model.{module}.lora_B.weight"] = b
            targets.add(module.rpartition(".")[2])
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "lora_dropout": 0.0,
        "target_modules": sorted(targets),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _by_module(naming: Naming, weight: Weight, a: Tensor, b: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """The modules that we fuse into one weight each get a copy of A, as do the experts that share a factor."""
    experts = max(len(a), len(b))
    pieces_of_b = naming.split(weight, b[0] if weight.kind == "other" else b.expand(experts, -1, -1))
    copies_of_a = a.expand(experts, -1, -1).repeat_interleave(len(weight.modules), 0)
    return {
        name.removesuffix(".weight"): (own_a.clone(), own_b)
        for own_a, (name, own_b) in zip(copies_of_a, pieces_of_b.items(), strict=True)
    }
