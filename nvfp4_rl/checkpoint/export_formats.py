"""The two NVFP4 checkpoint layouts, and what serving engines make of them."""

import re
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.config.precision import Precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.quant.minifloat import divide, encode_scale
from nvfp4_rl.quant.nvfp4 import BLOCK


def check_expressible(plan: PrecisionPlan, spec: ModelSpec, layout: str) -> None:
    formats: dict[int | None, set[str]] = {}
    for choice in plan.choices.values():
        if choice.weight.kind == "routed":
            formats.setdefault(choice.weight.layer, set()).add(choice.format)
    mixed = [layer for layer, found in formats.items() if len(found) > 1]
    reasons = {
        "no weight is quantized": not plan.quantized,
        "some experts are FP8": any(choice.format == "fp8" for choice in plan.quantized),
        f"engines run a layer's experts in one format, and layers {mixed} have two": mixed,
        "engines have per-token scales only for routed experts": any(c.weight.kind != "routed" for c in plan.quantized),
        "per-tensor activation scales would need calibration": plan.precision.activation_scale == "tensor",
        "this family stores its experts stacked, which has no NVFP4 form": spec.spelling.stacked_experts,
        "engines' names for this family's unquantized modules are not known": spec.spelling.renames,
    }
    for reason, applies in reasons.items():
        if applies:
            raise UserError(f"the {layout} format cannot express this run's policy: {reason}. Use --format bf16.")


def projection(layout: str, codes: Tensor, scales: Tensor, amax: Tensor, peak: float) -> dict[str, Tensor]:
    """Return one matrix's tensors. One layout stores the factor that encodes, the other its inverse."""
    gain = encode_scale(amax, peak)
    if layout == "modelopt":
        inverse = divide(1.0, gain, gain.device)
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": inverse, "input_scale": torch.tensor(1.0)}
    return {
        "weight_packed": codes,
        "weight_scale": scales,
        "weight_global_scale": gain[None],
        "input_global_scale": torch.ones(1),
    }


def quantization_config(layout: str, plan: PrecisionPlan, spec: ModelSpec) -> dict[str, Any]:
    # Whole names only: vLLM also matches an entry as a substring, so "model.layers.1" would cover layer 10.
    ignore = ["lm_head"]
    for choice in plan.choices.values():
        weight = choice.weight
        if choice.format != "bf16" or weight.layer is None or len(weight.shape) == 1:
            continue
        if weight.kind == "routed":
            experts = weight.label.rpartition(".")[0]
            ignore += [experts, f"{experts}.*" if layout == "modelopt" else rf"re:{re.escape(experts)}\..*"]
        else:
            ignore += map(spec.spelling.of, [*weight.modules, weight.label])
    ignore = list(dict.fromkeys(ignore))
    if layout == "modelopt":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": BLOCK, "ignore": ignore}
    element = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": BLOCK, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": element | {"dynamic": False},
        "input_activations": element | {"dynamic": "local"},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"experts": group},
        "ignore": ignore,
    }


def serving_advice(layout: str, precision: Precision, folder: str) -> str:
    """`folder` must be quoted for a shell."""
    lines = [
        "Per-token activation scales are a launch option, and need Blackwell. Without it the policy is another one.",
        f"  vllm serve {folder} --quantization-config.moe.activation=nvfp4_per_token",
    ]
    four_over_six = precision.four_over_six != "none"
    if layout == "modelopt":
        variables = ["SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION=1", "FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH=1"]
        if four_over_six:
            variables += [
                "FLASHINFER_NVFP4_4OVER6=1",
                f"FLASHINFER_NVFP4_4OVER6_ERR_MODE={precision.four_over_six.upper()}",
            ]
            if precision.bound.activations == 256:
                variables.append("FLASHINFER_NVFP4_4OVER6_E4M3_USE_256=1")
        server = f"python -m sglang.launch_server --model-path {folder} --moe-runner-backend flashinfer_trtllm_routed"
        lines.append(f"  {' '.join(variables)} {server}")
    else:
        lines.append("Warning: SGLang has per-token scales only for --format modelopt.")
    if four_over_six:
        lines.append(
            "Warning: vLLM fixes the activation bound at 448 and has no four-over-six setting, and this policy "
            f"uses {precision.four_over_six} with bound {precision.bound.activations}. Its activations will differ."
        )
    return "\n".join(lines)
