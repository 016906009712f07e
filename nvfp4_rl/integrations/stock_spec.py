"""Stock Megatron's layers, with MLPs that follow a precision policy and run our kernels."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_decoder_layer_specs
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from nvfp4_rl.backends.gpu.limits import check_expert_shapes
from nvfp4_rl.backends.probes import Probes
from nvfp4_rl.backends.start_check import KernelFault, check_kernels
from nvfp4_rl.config.launch import Kernels
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.integrations.stock_config import check_options, model_spec_of
from nvfp4_rl.integrations.stock_modules import LoneLinear, RoutedExperts
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.precision.plan import resolve

_PROJECTIONS = ("linear_fc1", "linear_fc2")


def blueprint_of(config: Any, precision: Precision, kernels: Kernels) -> Blueprint:
    """For a program that is not one of our jobs, on its current device."""
    if precision.scale_search != "none":
        raise UserError("the layer spec has no scale_search, which measures its inputs on an RL run's responses.")
    if "fp8" in (precision.attention, precision.cache):
        raise UserError("the layer spec leaves attention to Megatron, so `attention` and `cache` must be bf16.")
    spec = model_spec_of(config)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    blueprint = Blueprint(
        spec, resolve(precision, spec), device, exact=False, kernels=kernels, dtype=config.params_dtype
    )
    if device.type == "cuda" and (obstacle := _obstacle(blueprint)):
        warnings.warn(f"The experts run in plain PyTorch, which is slow, since {obstacle}", stacklevel=3)
        return replace(blueprint, plain=True)
    if blueprint.backend.needs_start_check:
        try:
            check_kernels(blueprint.backend, Probes(spec, blueprint.plan, device).of_experts())
        except KernelFault as fault:
            raise UserError(fault.finding + (" Pass kernels='portable'." if fault.is_native else "")) from fault
    return blueprint


def block_spec(config: Any, blueprint: Blueprint) -> Any:
    """Return the spec of this pipeline stage's layers."""
    check_options(config, blueprint.plan)
    uses_te = config.transformer_impl != "local"
    block = get_gpt_decoder_block_spec(config, uses_te)
    moe_layer = get_gpt_decoder_layer_specs(config, uses_te)[blueprint.spec.routed_layers[0]]
    layers = []
    for number, layer in enumerate(block.layer_specs, get_transformer_layer_offset(config)):
        name = f"decoder.layers.{number}.mlp"
        if number in blueprint.spec.routed_layers:
            parts = _routed_layer(layer.submodules, blueprint, name)
        else:
            parts = _dense_layer(layer.submodules, blueprint, name, norm=moe_layer.submodules.pre_mlp_layernorm)
        layers.append(replace(layer, submodules=parts))
    return replace(block, layer_specs=layers)


def _obstacle(blueprint: Blueprint) -> str | None:
    if blueprint.dtype != torch.bfloat16:
        return f"the kernels need params_dtype=torch.bfloat16, not {blueprint.dtype}."
    try:
        check_expert_shapes(blueprint.plan)
    except UserError as error:
        return str(error)
    return None


def _routed_layer(parts: Any, blueprint: Blueprint, name: str) -> Any:
    moe = replace(parts.mlp.keywords["submodules"], experts=partial(RoutedExperts, blueprint, f"{name}.experts"))
    if _is_quantized(blueprint, f"{name}.shared_experts"):
        moe = replace(moe, shared_experts=_with_our_matrices(moe.shared_experts, blueprint, f"{name}.shared_experts"))
    return replace(parts, mlp=partial(parts.mlp, submodules=moe))


def _dense_layer(parts: Any, blueprint: Blueprint, name: str, norm: Any) -> Any:
    """Transformer Engine has the norm inside the first projection. It moves out, and keeps its key in checkpoints."""
    if not _is_quantized(blueprint, name):
        return parts
    keys = parts.sharded_state_dict_keys_map | {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
    mlp = _with_our_matrices(parts.mlp, blueprint, name)
    return replace(parts, pre_mlp_layernorm=norm, mlp=mlp, sharded_state_dict_keys_map=keys)


def _is_quantized(blueprint: Blueprint, mlp: str) -> bool:
    names = {f"{mlp}.{projection}.weight" for projection in _PROJECTIONS}
    return any(choice.weight.name in names for choice in blueprint.plan.quantized)


def _with_our_matrices(builder: Any, blueprint: Blueprint, mlp: str) -> Any:
    ours = {each: partial(LoneLinear, blueprint, f"{mlp}.{each}.weight") for each in _PROJECTIONS}
    return partial(builder, submodules=replace(builder.keywords["submodules"], **ours))
