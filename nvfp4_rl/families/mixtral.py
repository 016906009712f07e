"""Mixtral: plain grouped attention, and experts whose matrices are named w1, w3 and w2."""

from nvfp4_rl.families.common import Config, grouped_attention, model_spec, require
from nvfp4_rl.families.spec import LayerSpec, ModelSpec, MoE, Spelling

SPELLING = Spelling(
    renames=(
        (".mlp.", ".block_sparse_moe."),
        (".gate_proj.weight", ".w1.weight"),
        (".up_proj.weight", ".w3.weight"),
        (".down_proj.weight", ".w2.weight"),
    )
)


def describe(config: Config) -> ModelSpec:
    require(config, router_jitter_noise=0.0)
    moe = MoE(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        normalize_top_k=True,
    )
    layer = LayerSpec(grouped_attention(config, window=config.sliding_window), moe)
    return model_spec(config, [layer] * config.num_hidden_layers, spelling=SPELLING)
