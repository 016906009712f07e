"""The method in your own Transformer Engine or Megatron-Core code. This module is public.

`precision` is a preset's name or a YAML file with a `precision` section. Keyword arguments replace its keys.
"""

from pathlib import Path
from typing import Any

import torch

from nvfp4_rl.config.architecture import parse_architecture
from nvfp4_rl.config.load import load_precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.precision.policy import resolve
from nvfp4_rl.precision.te_recipes import check_installed, te_recipe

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
    from nvfp4_rl.model.te_spec import te_block_spec

    dimensions = {
        "model_type": "qwen3_moe",  # only the experts' names and shapes are read
        "vocab_size": 1,
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_experts": config.num_moe_experts,
        "num_experts_per_tok": config.moe_router_topk,
        "moe_intermediate_size": config.moe_ffn_hidden_size,
    }
    return te_block_spec(config, resolve(settings, parse_architecture(dimensions)))
