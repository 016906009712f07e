"""Reading a stock `TransformerConfig`: the MLPs that it has, and the options that our modules cannot follow."""

from typing import Any

import torch

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import GroupedAttention
from nvfp4_rl.families.spec import DenseMLP, LayerSpec, ModelSpec, MoE, Rope, SharedExpert
from nvfp4_rl.precision.plan import PrecisionPlan

# Each of these changes what stock experts compute or are handed, or runs something else in their place.
NEEDED_VALUES = {
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    "activation_func_fp8_input_store": False,
    "glu_linear_offset": 0.0,
    "moe_apply_probs_on_input": False,
    "moe_latent_size": None,
    "moe_mlp_glu_interleave_size": None,
    "moe_shared_expert_glu_interleave_size": None,
    "moe_expert_rank_capacity_factor": None,
    "moe_combine_bwd_dtype": "bf16",
    "moe_dispatch_fwd_dtype": "bf16",
    "moe_megakernel_backend": None,
    "moe_paged_stash": False,
    "moe_training_matches_inference": False,
    "moe_virtual_expert_load_balance": False,
    "fp8": None,
    "fp4": None,
    "quant_recipe": None,
    "use_kitchen": False,
    "expert_tensor_parallel_size": 1,
    "gtp_weight_remat_size": 1,
    "expert_gtp_weight_remat_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "pipeline_model_parallel_layout": None,
}


def check_options(config: Any, plan: PrecisionPlan) -> None:
    unmet = [f"{name}={value!r}" for name, value in NEEDED_VALUES.items() if getattr(config, name) != value]
    if config.activation_func is not torch.nn.functional.silu:
        unmet.append("activation_func=torch.nn.functional.silu")
    if config.tensor_model_parallel_size > 1 and any(not choice.weight.is_routed for choice in plan.quantized):
        unmet.append("tensor_model_parallel_size=1 to quantize shared experts or dense layers")
    if unmet:
        raise UserError(f"the layer spec needs {', '.join(unmet)}.")


def model_spec_of(config: Any) -> ModelSpec:
    """Only the MLPs' names and shapes are read from the result."""
    if not config.num_moe_experts:
        raise UserError("the layer spec quantizes routed experts, and this config has no num_moe_experts.")
    attention = GroupedAttention(config.num_attention_heads, config.num_query_groups, config.kv_channels, scale=1.0)
    shared_size = config.moe_shared_expert_intermediate_size
    shared = SharedExpert(shared_size, gated=False) if shared_size else None
    moe = MoE(config.num_moe_experts, config.moe_router_topk, config.moe_ffn_hidden_size, True, shared)
    is_routed = config.moe_layer_freq
    if isinstance(is_routed, int):
        is_routed = [layer % is_routed == 0 for layer in range(config.num_layers)]
    return ModelSpec(
        family="megatron",
        layers=tuple(LayerSpec(attention, moe if each else DenseMLP(config.ffn_hidden_size)) for each in is_routed),
        hidden_size=config.hidden_size,
        vocabulary=1,
        max_positions=1,
        rope=Rope(theta=1.0),
        norm_eps=config.layernorm_epsilon,
        tied_embeddings=False,
        init_std=config.init_method_std,
    )
