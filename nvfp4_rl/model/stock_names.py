"""Where the keys of stock Megatron's checkpoints differ from our attribute names."""

from collections.abc import Container
from typing import assert_never

from nvfp4_rl.families.mixers import GatedDeltaNet, GroupedAttention, LatentAttention, MixerSpec
from nvfp4_rl.families.spec import DenseMLP, LayerSpec

_RENAMED = {
    "self_attention.qkv_bias.weight": "self_attention.linear_qkv.bias",
    "self_attention.proj_bias.weight": "self_attention.linear_proj.bias",
    "mlp.experts.": "mlp.experts.experts.",
    "mlp.shared_gate.weight": "mlp.shared_experts.gate_weight",
    "mlp.choice_bias.weight": "mlp.router.expert_bias",
}
# Transformer Engine's spec fuses a norm into the projection after it.
_BEFORE_QKV = {"input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight"}
_BEFORE_A_DENSE_MLP = {"pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight"}
_OF_LATENTS = {
    "self_attention.q_layernorm.weight": "self_attention.linear_q_up_proj.layer_norm_weight",
    "self_attention.kv_layernorm.weight": "self_attention.linear_kv_up_proj.layer_norm_weight",
}


def stock_names(layer: LayerSpec) -> dict[str, str]:
    """Those of Transformer Engine's spec, by ours, within one layer."""
    return _RENAMED | _of_mixer(layer.mixer) | (_BEFORE_A_DENSE_MLP if isinstance(layer.ffn, DenseMLP) else {})


def _of_mixer(mixer: MixerSpec) -> dict[str, str]:
    match mixer:
        case GroupedAttention():
            return _BEFORE_QKV
        case LatentAttention():
            return _OF_LATENTS
        case GatedDeltaNet():  # stock Megatron's has its rows in another order, so the two share no checkpoints
            return {}
    assert_never(mixer)


def stored_key(key: str, stored: Container[str]) -> str:
    """Megatron's local spec names some norms the other way: as fused where they are apart, or the reverse."""
    for apart, fused in (_BEFORE_A_DENSE_MLP | _OF_LATENTS).items():
        for other in (key.replace(apart, fused), key.replace(fused, apart)):
            if other != key and other in stored:
                return other
    return key
