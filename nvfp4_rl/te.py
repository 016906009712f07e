"""The method in your own Transformer Engine or Megatron-Core code. This module is public.

`precision` is a preset's name or a YAML file with a `precision` section. Keyword arguments replace its keys.
"""

from pathlib import Path
from typing import Any, get_args

import torch

from nvfp4_rl.config.launch import Kernels
from nvfp4_rl.config.load import load_precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.integrations.te_recipes import check_installed, te_recipe

__all__ = ["layer_spec", "recipe"]


def recipe(precision: str | Path = "nvfp4_rl", **keys: Any) -> Any:
    """Return a recipe for `te.autocast`. It quantizes every linear module that runs under it: no overrides apply."""
    settings = load_precision(precision, keys)
    if settings.experts == "bf16":
        raise UserError("BF16 needs no recipe: run the module outside te.autocast.")
    check_installed()
    return te_recipe(settings.experts, settings, torch.cuda.get_device_capability()[0])


def layer_spec(config: Any, precision: str | Path = "nvfp4_rl", *, kernels: Kernels = "auto", **keys: Any) -> Any:
    """Return the `transformer_layer_spec` of a `GPTModel` with this `TransformerConfig`.

    The layers are Megatron's own. Their MLPs follow `precision`, with its overrides, and run on our grouped kernels.
    `kernels` is as `launch.kernels` in a recipe.
    """
    settings = load_precision(precision, keys)
    if kernels not in get_args(Kernels):
        raise UserError(f"kernels must be one of {', '.join(get_args(Kernels))}, not {kernels!r}.")
    if config.transformer_impl != "local":
        check_installed()
    from nvfp4_rl.integrations.stock_spec import block_spec, blueprint_of  # `recipe` needs no Megatron

    return block_spec(config, blueprint_of(config, settings, kernels))
