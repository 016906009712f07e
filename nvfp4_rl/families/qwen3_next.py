"""Qwen3-Next: three layers of Gated DeltaNet to each of gated attention, and norms whose weights are centred on 0."""

from typing import Any

from nvfp4_rl.families.common import Config, grouped_attention, layers_by_type, model_spec, require
from nvfp4_rl.families.mixers import GatedDeltaNet, MixerSpec
from nvfp4_rl.families.qwen2_moe import experts
from nvfp4_rl.families.spec import DenseMLP, ModelSpec, MoE, Spelling


def describe(config: Config) -> ModelSpec:
    require(config, decoder_sparse_step=1, mlp_only_layers=[])
    return hybrid_spec(config, experts(config, config.norm_topk_prob), Spelling(head="mtp"), by_key_head=True)


def hybrid_spec(config: Config, ffn: DenseMLP | MoE, spelling: Spelling, **of_delta_net: Any) -> ModelSpec:
    biased = config.attention_bias
    mixers: dict[str, MixerSpec] = {
        "full_attention": grouped_attention(config, qk_norm=True, gated=True, qkv_bias=biased, output_bias=biased),
        "linear_attention": GatedDeltaNet(
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            **of_delta_net,
        ),
    }
    layers = layers_by_type(config, mixers, ffn)
    return model_spec(config, layers, rotates_a_part=True, norm_offset=1.0, spelling=spelling)
