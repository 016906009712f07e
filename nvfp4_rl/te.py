"""The method in your own Transformer Engine or Megatron-Core code. This module is public.

`precision` is a preset's name or a YAML file with a `precision` section. Keyword arguments replace its keys.
"""

from pathlib import Path
from typing import Any

import torch

from nvfp4_rl.config.load import load_precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.spec import GroupedAttention, LayerSpec, ModelSpec, MoE, Rope
from nvfp4_rl.integrations.te_recipes import check_installed, te_recipe
from nvfp4_rl.precision.plan import resolve

__all__ = ["layer_spec", "recipe"]


def recipe(precision: str | Path = "nvfp4_rl", **keys: Any) -> Any:
    """Return a recipe for `te.autocast`. It quantizes every linear module that runs under it: no overrides apply."""
    settings = load_precision(precision, keys)
    if settings.experts == "bf16":
        raise UserError("BF16 needs no recipe: run the module outside te.autocast.")
    check_installed()
    return te_recipe(settings.experts, settings, torch.cuda.get_device_capability()[0])


def layer_spec(config: Any, precision: str | Path = "nvfp4_rl", **keys: Any) -> Any:
    """Return the `transformer_layer_spec` of a `GPTModel` with this `TransformerConfig`.

    The layers are Megatron's own for Transformer Engine. Their routed experts follow `precision`, with its overrides.
    """
    settings = load_precision(precision, keys)
    check_installed()
    from nvfp4_rl.integrations.te_spec import te_block_spec

    if not config.num_moe_experts:
        raise UserError("the layer spec quantizes routed experts, and this config has no num_moe_experts.")
    # Only the routed experts' names and shapes are read from this spec.
    attention = GroupedAttention(
        config.num_attention_heads, config.num_query_groups, config.kv_channels, scale=1.0, qk_norm=True
    )
    moe = MoE(config.num_moe_experts, config.moe_router_topk, config.moe_ffn_hidden_size, normalize_top_k=True)
    spec = ModelSpec(
        family="megatron",
        layers=(LayerSpec(attention, moe),) * config.num_layers,
        hidden_size=config.hidden_size,
        vocabulary=1,
        max_positions=1,
        rope=Rope(theta=1.0),
        norm_eps=config.layernorm_epsilon,
        tied_embeddings=False,
        init_std=config.init_method_std,
    )
    return te_block_spec(config, resolve(settings, spec))
