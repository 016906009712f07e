"""Granite MoE: four multipliers, and checkpoints that stack the experts."""

from nvfp4_rl.families import mixtral
from nvfp4_rl.families.common import Config, grouped_attention, model_spec, require
from nvfp4_rl.families.spec import LayerSpec, ModelSpec, MoE, Spelling

_ROUTER = ("mlp.gate.weight", "block_sparse_moe.router.layer.weight")
_SPELLING = Spelling(
    renames=(
        _ROUTER,
        ("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
        ("mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"),
    ),
    stacked_experts=True,
    unstacked=Spelling(renames=(_ROUTER, *mixtral.SPELLING.renames)),  # as vLLM names them after cutting the stacks
)


def describe(config: Config) -> ModelSpec:
    require(config, attention_bias=False)
    moe = MoE(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        normalize_top_k=True,
    )
    layer = LayerSpec(grouped_attention(config, scale=config.attention_multiplier), moe)
    return model_spec(
        config,
        [layer] * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
        spelling=_SPELLING,
    )
