"""The model families: all that differs between them, in their Hugging Face configs and weight names."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    settings: dict[str, str]
    """`Architecture` field -> config key, beyond those that all families share."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """`Architecture` field -> value, where the config does not give it."""
    renames: dict[str, str] = field(default_factory=dict)
    """Part of a weight's name in Qwen -> the same part in this family's checkpoints."""
    stacked_experts: bool = False
    """Whether its published checkpoints keep a projection of all experts in one tensor."""
    trainable: bool = True
    """If not, it can only be planned."""


FAMILIES = {
    "qwen3_moe": Family(
        settings={"expert_size": "moe_intermediate_size", "normalize_top_k": "norm_topk_prob"},
        defaults={"qk_norm": True, "normalize_top_k": False},
    ),
    "qwen2_moe": Family(
        settings={
            "expert_size": "moe_intermediate_size",
            "shared_expert_size": "shared_expert_intermediate_size",
            "normalize_top_k": "norm_topk_prob",
            "qkv_bias": "qkv_bias",
        },
        defaults={"qkv_bias": True, "normalize_top_k": False},
    ),
    "deepseek_v3": Family(
        settings={
            "experts": "n_routed_experts",
            "expert_size": "moe_intermediate_size",
            "shared_experts": "n_shared_experts",
            "dense_layers": "first_k_dense_replace",
            "dense_size": "intermediate_size",
            "q_rank": "q_lora_rank",
            "kv_rank": "kv_lora_rank",
            "head_size": "qk_nope_head_dim",
            "rope_size": "qk_rope_head_dim",
            "value_size": "v_head_dim",
        },
        renames={"shared_expert.": "shared_experts."},
        trainable=False,
    ),
    "granitemoe": Family(
        settings={
            "expert_size": "intermediate_size",
            "attention_scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_divisor": "logits_scaling",
        },
        defaults={"attention_scale": 1.0},
        stacked_experts=True,
        renames={
            "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
            "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
            "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
        },
    ),
}
