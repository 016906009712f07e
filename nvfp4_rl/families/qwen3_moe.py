"""Qwen3-MoE: queries and keys are normalized."""

from nvfp4_rl.families.common import Config, grouped_attention, model_spec, require
from nvfp4_rl.families.spec import LayerSpec, ModelSpec, MoE


def describe(config: Config) -> ModelSpec:
    require(config, attention_bias=False, decoder_sparse_step=1, mlp_only_layers=[])
    moe = MoE(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        normalize_top_k=config.norm_topk_prob,
    )
    layer = LayerSpec(grouped_attention(config, qk_norm=True, window=config.sliding_window), moe)
    return model_spec(config, [layer] * config.num_hidden_layers)
