"""From a `config.json` to a spec, by the table of model families."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from nvfp4_rl.errors import UserError, did_you_mean
from nvfp4_rl.families import (
    deepseek_v3,
    glm4_moe,
    gpt_oss,
    granitemoe,
    llama,
    mixtral,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)
from nvfp4_rl.families.common import Config
from nvfp4_rl.families.reading import family_of, read_config
from nvfp4_rl.families.spec import TEXT_CONFIG, ModelSpec

# By `model_type`.
FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "deepseek_v3": deepseek_v3.describe,
    "glm4_moe": glm4_moe.describe,
    "gpt_oss": gpt_oss.describe,
    "granitemoe": granitemoe.describe,
    "llama": llama.describe,
    "mixtral": mixtral.describe,
    "qwen2": qwen2.describe,
    "qwen2_moe": qwen2_moe.describe,
    "qwen3": qwen3.describe,
    "qwen3_5": qwen3_5.describe_multimodal,
    "qwen3_5_moe": qwen3_5.describe_multimodal,
    "qwen3_5_moe_text": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_next.describe,
}


def check_family(config: Mapping[str, Any]) -> None:
    model_type = family_of(config)
    if model_type in FAMILIES:
        return
    from transformers import CONFIG_MAPPING

    trained = f"The families that train are {', '.join(FAMILIES)}."
    if model_type in CONFIG_MAPPING:
        raise UserError(f"model_type is '{model_type}', an architecture that is not supported. {trained}")
    # A slip in the name of another architecture must not lead to one of ours.
    suggestion = did_you_mean(model_type, CONFIG_MAPPING.keys())
    is_ours = suggestion == did_you_mean(model_type, FAMILIES)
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
    if config.get("rope_scaling") or TEXT_CONFIG in config:  # those take transformers' functions
        return describe(config)
    rope_parameters = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    return _described(SimpleNamespace(**config, rope_parameters=rope_parameters), config)


def _described(read: Config, given: dict[str, Any]) -> ModelSpec:
    """Block FP8 and MXFP4 are decoded on loading, so the config that checkpoints and exports get does not name them."""
    config = dict(given)
    quantization = config.get("quantization_config")
    if not quantization or quantization.get("quant_method") in ("fp8", "mxfp4"):
        config.pop("quantization_config", None)
    return replace(FAMILIES[read.model_type](read), config=config)
