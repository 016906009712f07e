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
    """Part of a weight's name in Qwen3-MoE -> the same part in this family's checkpoints."""


FAMILIES = {
    "qwen3_moe": Family(
        settings={"expert_size": "moe_intermediate_size", "normalize_top_k": "norm_topk_prob"},
        defaults={"qk_norm": True, "normalize_top_k": False},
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
        renames={
            "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
            "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
            "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
        },
    ),
}
