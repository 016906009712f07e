"""From a `config.json` to a spec. A family is a module here that is named for its `model_type` and has `describe`."""

import copy
import pkgutil
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import NoneType, SimpleNamespace
from typing import Any, get_args

from nvfp4_rl.errors import UserError, did_you_mean
from nvfp4_rl.families.common import Config, require
from nvfp4_rl.families.spec import ModelSpec

_SIZES = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim num_experts "
    "num_local_experts num_experts_per_tok intermediate_size moe_intermediate_size max_position_embeddings"
)


@cache
def families() -> dict[str, Callable[[Config], ModelSpec]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {name: import_module(f"{__package__}.{name}") for name in names if f"{__package__}.{name}" != __name__}
    return {name: module.describe for name, module in modules.items() if hasattr(module, "describe")}


def describe(config: dict[str, Any]) -> ModelSpec:
    """The config means what transformers takes it to mean, with its defaults and older spellings."""
    model_type = str(config.get("model_type"))
    if model_type not in families():
        hint = did_you_mean(model_type, families())
        raise UserError(f"model_type is '{model_type}'; supported are {', '.join(families())}.{hint}")
    for key in _SIZES.split():
        if isinstance(size := config.get(key), int) and size < 1:
            raise UserError(f"{key} must be positive, not {size}.")
    return _described(_read_by_transformers(config), config)


def describe_shipped(config: dict[str, Any]) -> ModelSpec:
    """The same in no time, for the configs in `recipes/models/`: they leave nothing to a default."""
    rope_parameters = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    return _described(SimpleNamespace(**config, rope_parameters=rope_parameters), config)


def _described(read: Config, given: dict[str, Any]) -> ModelSpec:
    spec = replace(families()[read.model_type](read), config=given)
    if spec.trainable:
        if given.get("quantization_config"):
            raise UserError("this checkpoint is already quantized. Training needs the BF16 original.")
        require(read, hidden_act="silu")
        require(SimpleNamespace(**read.rope_parameters), rope_type="default", partial_rotary_factor=1.0)
    return spec


def _read_by_transformers(config: dict[str, Any]) -> Config:
    from huggingface_hub.errors import StrictDataclassError
    from transformers import CONFIG_MAPPING  # slow: it imports torch

    config_class = CONFIG_MAPPING[config["model_type"]]
    types = {field.name: get_args(field.type) or (field.type,) for field in fields(config_class)}
    # Its types are strict, and in YAML people write 6 for 6.0, and null to take a key back.
    keys = {}
    for key, value in copy.deepcopy(config).items():
        allowed = types.get(key, ())
        if value is not None or NoneType in allowed:
            keys[key] = float(value) if type(value) is int and float in allowed and int not in allowed else value
    try:
        return config_class.from_dict(keys)
    except (StrictDataclassError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"transformers refuses this config: {' '.join(str(error).split())}") from None
