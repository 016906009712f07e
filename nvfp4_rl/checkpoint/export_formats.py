"""The two NVFP4 checkpoint layouts."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mtp import head_weights
from nvfp4_rl.families.spec import LANGUAGE_MODEL, ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.quant.minifloat import divide, encode_scale
from nvfp4_rl.quant.nvfp4 import BLOCK


class Layout(NamedTuple):
    """The names of a matrix's tensors, beside its `weight_scale`."""

    codes: str
    factor: str
    input_factor: str
    factor_shape: tuple[int, ...]
    factor_encodes: bool  # or else it decodes


ACTIVATIONS = "nvfp4_rl_activations"  # in `config.json`: the policy's, which a dense model's file cannot tell engines
_WEIGHT_ONLY = "W4A16_NVFP4"  # modelopt's name
LAYOUTS = {
    "modelopt": Layout("weight", "weight_scale_2", "input_scale", (), factor_encodes=False),
    "compressed-tensors": Layout(
        "weight_packed", "weight_global_scale", "input_global_scale", (1,), factor_encodes=True
    ),
}


def check_expressible(plan: PrecisionPlan, spec: ModelSpec, layout: str) -> None:
    formats: dict[int | None, set[str]] = {}
    for choice in plan.choices.values():
        if choice.weight.part == "routed":
            formats.setdefault(choice.weight.layer, set()).add(choice.format)
    mixed = [layer for layer, found in formats.items() if len(found) > 1]
    reasons = {
        "no weight is quantized": not plan.quantized_experts,
        "some experts are FP8": any(choice.format == "fp8" for choice in plan.quantized_experts),
        f"engines run a layer's experts in one format, and layers {mixed} have two": mixed,
        "engines have per-token scales only for routed experts": spec.moe
        and any(not c.weight.is_routed for c in plan.quantized_experts),
        "per-tensor activation scales would need calibration": plan.precision.activation_scale == "tensor",
    }
    for reason, applies in reasons.items():
        if applies:
            raise UserError(f"the {layout} format cannot express this run's policy: {reason}. Use --format bf16.")


def projection(layout: str, codes: Tensor, scales: Tensor, amax: Tensor, peak: float) -> dict[str, Tensor]:
    """Return one matrix's tensors."""
    names = LAYOUTS[layout]
    gain = encode_scale(amax, peak)
    factor = gain if names.factor_encodes else divide(1.0, gain, gain.device)
    return {
        names.codes: codes,
        "weight_scale": scales,
        names.factor: factor.reshape(names.factor_shape),
    }


def placeholders(layout: Layout, weight: Weight) -> dict[str, Tensor]:
    """Engines want a factor for an expert's activations, where each token has its own. A dense MLP must have none."""
    return {layout.input_factor: torch.ones(layout.factor_shape)} if weight.is_routed else {}


def quantization_config(
    layout: str, plan: PrecisionPlan, spec: ModelSpec, head_layers: int = 0, vision_modules: Sequence[str] = ()
) -> dict[str, Any]:
    """The `head_layers` of multi-token prediction and the `vision_modules` stay as they came, in BF16."""
    # Whole names only: vLLM also matches an entry as a substring, so "model.layers.1" would cover layer 10.
    ignore = ["lm_head", *vision_modules]
    spelling = spec.spelling.in_nvfp4
    unquantized = [choice.weight for choice in plan.choices.values() if choice.stored_format == "bf16"]
    for depth in range(head_layers):
        unquantized += head_weights(spec, depth)
        if spec.spelling.head == "last_layers":
            ignore.append(f"model.layers.{len(spec.layers) + depth}.shared_head.head")
    for weight in unquantized:
        if weight.layer is None or not weight.is_matrix:
            continue
        if weight.is_routed:
            experts = spelling.of(weight.label.rpartition(".")[0])
            ignore += [experts, f"{experts}.*" if layout == "modelopt" else _all_under(experts)]
        else:
            ignore += (
                spelling.of(f"{name}.weight").removesuffix(".weight") for name in [*weight.modules, weight.label]
            )
    ignore = list(dict.fromkeys(ignore))
    # An engine would scale a dense MLP's activations by one number from the file, and none would be the policy's.
    weights_only = plan.precision.activations == "bf16" or not spec.moe
    if layout == "modelopt":
        algorithm = _WEIGHT_ONLY if weights_only else "NVFP4"
        return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": BLOCK, "ignore": ignore}
    element = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": BLOCK, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": element | {"dynamic": False},
        "input_activations": None if weights_only else element | {"dynamic": "local"},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"experts": group},
        "ignore": ignore,
    }


def _all_under(module: str) -> str:
    """Return a pattern for compressed-tensors. vLLM renames a multimodal model's modules, but not such patterns."""
    name = re.escape(module).replace(re.escape(LANGUAGE_MODEL), r".*model\.")
    return rf"re:{name}\..*"


def transformers_reads(layout: str, spec: ModelSpec) -> bool:
    """Its text-only classes would not match the names of a multimodal model's unquantized modules."""
    return layout == "compressed-tensors" and not spec.moe and not spec.spelling.is_multimodal


def was_weight_only(model_config: dict[str, Any]) -> bool:
    """Whether the policy of an export had BF16 activations."""
    if ACTIVATIONS in model_config:
        return model_config[ACTIVATIONS] == "bf16"
    config = model_config["quantization_config"]
    if config["quant_method"] == "modelopt":
        return config.get("quant_algo") == _WEIGHT_ONLY
    return not any(group.get("input_activations") for group in config.get("config_groups", {}).values())
