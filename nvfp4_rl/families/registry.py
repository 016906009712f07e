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
from nvfp4_rl.families.reading import family_of, read_config
from nvfp4_rl.families.spec import ModelSpec


@cache
def families() -> dict[str, Callable[[Config], ModelSpec]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {name: import_module(f"{__package__}.{name}") for name in names if f"{__package__}.{name}" != __name__}
    describers = {name: getattr(module, "describe", None) for name, module in modules.items()}
    return {name: each for name, each in describers.items() if each and each is not describe}  # some import this one


def check_family(config: Mapping[str, Any]) -> None:
    model_type = family_of(config)
    if model_type in families():
        return
    from transformers import CONFIG_MAPPING

    trained = f"The families that train are {', '.join(families())}."
    if model_type in CONFIG_MAPPING:
        raise UserError(f"model_type is '{model_type}', an architecture that is not supported. {trained}")
    # A slip in the name of another architecture must not lead to one of ours.
    suggestion = did_you_mean(model_type, CONFIG_MAPPING.keys())
    is_ours = suggestion == did_you_mean(model_type, families())
    raise UserError(f"model_type is {model_type[:80]!r}. {trained}{suggestion if is_ours else ''}")


def describe(config: dict[str, Any]) -> ModelSpec:
    """The config means what transformers takes it to mean, with its defaults and older spellings."""
    check_family(config)
    read = read_config(config)
    try:
        return _described(read, config)
    except (ArithmeticError, AttributeError, KeyError, TypeError) as error:  # transformers leaves many keys unchecked
        raise UserError(f"this config has a value that cannot be used: {error!r}.") from None


def describe_shipped(config: dict[str, Any]) -> ModelSpec:
    """The same in no time, for the configs in `recipes/models/`: they leave nothing to a default."""
    if config.get("rope_scaling"):  # that takes transformers' functions
        return describe(config)
    rope_parameters = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    return _described(SimpleNamespace(**config, rope_parameters=rope_parameters), config)


def _described(read: Config, given: dict[str, Any]) -> ModelSpec:
    """Block FP8 is decoded on loading, so the spec's config, which checkpoints and exports get, does not name it."""
    config = dict(given)
    quantization = config.get("quantization_config")
    if not quantization or quantization.get("quant_method") == "fp8":
        config.pop("quantization_config", None)
    return replace(families()[read.model_type](read), config=config)
