"""DeepSeek-V3: latent attention, dense first layers and ungated shared experts."""

import math

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.common import Config, model_spec, require
from nvfp4_rl.families.mixers import LatentAttention, MixerSpec
from nvfp4_rl.families.spec import DenseMLP, LayerSpec, ModelSpec, MoE, SharedExpert, SigmoidRouter, Spelling

_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
SPELLING = Spelling(shared_module="shared_experts", head="last_layers", implied_keys=tuple(_ROUTER.items()))


def describe(config: Config) -> ModelSpec:
    require(config, attention_bias=False, moe_layer_freq=1, **_ROUTER)
    require(config, num_key_value_heads=config.num_attention_heads, head_dim=config.qk_rope_head_dim)
    if config.v_head_dim is None:
        raise UserError("v_head_dim must be a number.")
    attention = LatentAttention(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rotary_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        scale=_softmax_scale(config),
        interleaved=bool(config.rope_interleave),
    )
    return model_spec(config, layers_with(attention, config), spelling=SPELLING)


def layers_with(attention: MixerSpec, config: Config) -> list[LayerSpec]:
    if config.first_k_dense_replace >= config.num_hidden_layers:
        raise UserError(f"first_k_dense_replace is {config.first_k_dense_replace}, so no layer has experts.")
    shared_size = config.n_shared_experts * config.moe_intermediate_size
    moe = MoE(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        normalize_top_k=config.norm_topk_prob,
        shared=SharedExpert(shared_size, gated=False) if shared_size else None,
        sigmoid=SigmoidRouter(config.n_group or 1, config.topk_group or 1, config.routed_scaling_factor),
    )
    return [
        LayerSpec(attention, DenseMLP(config.intermediate_size) if number < config.first_k_dense_replace else moe)
        for number in range(config.num_hidden_layers)
    ]


def _softmax_scale(config: Config) -> float:
    """Scaled positions also sharpen the softmax."""
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return scale
    return scale * (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
