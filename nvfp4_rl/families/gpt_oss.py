"""gpt-oss: sliding windows in every other layer, attention sinks, biases everywhere, and a clamped activation."""

from nvfp4_rl.families.common import Config, grouped_attention, layers_with_windows, model_spec
from nvfp4_rl.families.spec import Clamp, ModelSpec, MoE, Spelling

_ROUTER = (".mlp.gate.", ".mlp.router.")
_SPELLING = Spelling(
    renames=(_ROUTER, ("gate_up_proj.bias", "gate_up_proj_bias"), ("down_proj.bias", "down_proj_bias")),
    stacked_experts=True,
    transposed_experts=True,
    unstacked=Spelling(renames=(_ROUTER,)),
)


def describe(config: Config) -> ModelSpec:
    moe = MoE(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        normalize_top_k=True,
        biased=True,
        clamp=Clamp(config.swiglu_limit, getattr(config, "swiglu_alpha", 1.702)),
    )
    biased = config.attention_bias
    attention = grouped_attention(config, qkv_bias=biased, output_bias=biased, sinks=True)
    return model_spec(config, layers_with_windows(config, attention, moe), spelling=_SPELLING)
