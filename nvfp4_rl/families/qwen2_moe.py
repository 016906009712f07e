"""Qwen2-MoE: biased queries, keys and values, and a shared expert with a gate."""

from nvfp4_rl.families.common import Config, grouped_attention, layers_with_windows, model_spec, require
from nvfp4_rl.families.spec import ModelSpec, MoE, SharedExpert


def describe(config: Config) -> ModelSpec:
    require(config, decoder_sparse_step=1, mlp_only_layers=[])
    moe = experts(config, config.norm_topk_prob)
    return model_spec(config, layers_with_windows(config, grouped_attention(config, qkv_bias=config.qkv_bias), moe))


def experts(config: Config, normalize_top_k: bool) -> MoE:
    shared_size = config.shared_expert_intermediate_size
    return MoE(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        normalize_top_k=normalize_top_k,
        shared=SharedExpert(shared_size, gated=True) if shared_size else None,
    )
