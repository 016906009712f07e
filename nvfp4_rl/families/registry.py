"""From a `config.json` to a spec. A family is a module here that is named for its `model_type` and has `describe`."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nvfp4_rl.errors import UserError, did_you_mean
from nvfp4_rl.families.common import Config
from nvfp4_rl.families.reading import read_config
from nvfp4_rl.families.spec import ModelSpec

_ONLY_PLANNED = ("deepseek_v3",)


@cache
def families() -> dict[str, Callable[[Config], ModelSpec]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {name: import_module(f"{__package__}.{name}") for name in names if f"{__package__}.{name}" != __name__}
    return {name: module.describe for name, module in modules.items() if hasattr(module, "describe")}


def check_family(config: Mapping[str, Any]) -> None:
    model_type = str(config.get("model_type"))
    if model_type not in families():
        trained = ", ".join(name for name in families() if name not in _ONLY_PLANNED)
        raise UserError(
            f"model_type is '{model_type}'. The families that train are {trained}, "
            f"and `plan` also takes {', '.join(_ONLY_PLANNED)}.{did_you_mean(model_type, families())}"
        )


def describe(config: dict[str, Any]) -> ModelSpec:
    """The config means what transformers takes it to mean, with its defaults and older spellings."""
    check_family(config)
    return _described(read_config(config), config)


def describe_shipped(config: dict[str, Any]) -> ModelSpec:
    """The same in no time, for the configs in `recipes/models/`: they leave nothing to a default."""
    rope_parameters = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    return _described(SimpleNamespace(**config, rope_parameters=rope_parameters), config)


def _described(read: Config, given: dict[str, Any]) -> ModelSpec:
    """Block FP8 is decoded on loading, so the spec's config, which checkpoints and exports get, does not name it."""
    config = dict(given)
    quantization = config.pop("quantization_config", None)
    spec = replace(families()[read.model_type](read), config=config)
    if quantization and spec.trainable and not _is_block_fp8(quantization):
        raise UserError("this checkpoint is already quantized. Training needs the BF16 original, or block FP8.")
    return spec


def _is_block_fp8(quantization: Any) -> bool:
    return isinstance(quantization, dict) and quantization.get("quant_method") == "fp8"
