"""Having transformers read a config, which may have been typed in YAML or changed by `model.config`."""

import copy
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import Field, FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.common import Config
from nvfp4_rl.families.spec import TEXT_CONFIG

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")  # the first that is given counts

# Each with a limit far above any model's. Beyond it, merely listing the weights would exhaust the memory.
_SIZES = {
    "num_hidden_layers": 1 << 10,
    "full_attention_interval": 1 << 10,
    "num_labels": 1 << 16,  # transformers names each one
    "max_position_embeddings": 1 << 31,
    **dict.fromkeys([*EXPERT_COUNTS, "num_experts_per_tok", "num_attention_heads", "num_key_value_heads"], 1 << 12),
    **dict.fromkeys(["head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 1 << 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"], 1 << 12),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 1 << 16),
    **dict.fromkeys(["hidden_size", "q_lora_rank", "kv_lora_rank"], 1 << 20),
    **dict.fromkeys(["vocab_size", "intermediate_size", "moe_intermediate_size"], 1 << 24),
}
HEAD_LAYER_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")  # where a config has both, the first holds
_UNUSED = ("model_type", "dtype", "torch_dtype")  # the class and the precision plan decide
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}  # which transformers lacks, and reads this way inside later Kimi models
_TEXT_FAMILIES = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}  # within each multimodal one
_OF_THE_WHOLE = ("model_type", "quantization_config", "tie_word_embeddings")  # not only of its language model


def family_of(config: Mapping[str, Any]) -> str:
    model_type = str(config.get("model_type"))
    return _OTHER_NAMES.get(model_type, model_type)


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the config of a multimodal model's language model, and any other as it is."""
    if (family := _TEXT_FAMILIES.get(family_of(config))) is None:
        return config
    if not isinstance(text := config.get(TEXT_CONFIG), dict):
        raise UserError(f"a {family_of(config)} config needs a {TEXT_CONFIG}. Without one, the model_type is {family}.")
    return text | {"model_type": family}


def overridden(config: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """In a multimodal config, the language model's keys may be typed with or without `text_config`."""
    merged = {**config, **typed}
    if family_of(merged) not in _TEXT_FAMILIES:
        return merged
    outer = declared_keys(family_of(merged)).union(_OF_THE_WHOLE)
    inner = {key: value for key, value in typed.items() if key not in outer or key == "tie_word_embeddings"}
    for given in (config.get(TEXT_CONFIG), typed.get(TEXT_CONFIG)):
        if not isinstance(given or {}, dict):
            raise UserError(f"{TEXT_CONFIG} must be a mapping.")
    text = (config.get(TEXT_CONFIG) or {}) | (typed.get(TEXT_CONFIG) or {}) | inner
    return {**config, **{key: value for key, value in typed.items() if key in outer}, TEXT_CONFIG: text}


def declared_keys(model_type: str) -> set[str]:
    """Return the keys that transformers' class for this family has, under any of their names."""
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[model_type]
    return {field.name for field in fields(config_class)} | set(config_class.attribute_map)


def without_withdrawn(config: Mapping[str, Any]) -> dict[str, Any]:
    """In YAML, null also serves to take a key back."""
    types = _declared_types(family_of(config))
    kept = {key: value for key, value in config.items() if value is not None or NoneType in types.get(key, ())}
    return kept | {TEXT_CONFIG: without_withdrawn(text_part(config))} if family_of(config) in _TEXT_FAMILIES else kept


def read_config(config: dict[str, Any]) -> Config:
    from huggingface_hub.errors import StrictDataclassError
    from transformers import CONFIG_MAPPING  # slow: it imports torch

    if not isinstance(config.get("quantization_config") or {}, dict):
        raise UserError("quantization_config must be a mapping.")
    config_class = CONFIG_MAPPING[family_of(config)]
    types = _declared_types(family_of(config))
    keys: dict[str, Any] = {}
    for key, value in copy.deepcopy(without_withdrawn(config)).items():
        if key not in _UNUSED:
            keys[key] = value if value is None else _converted(key, value, types.get(key, ()))
    if counts := [keys.pop(key) for key in EXPERT_COUNTS if keys.get(key)]:
        keys |= {key: counts[0] for key in EXPERT_COUNTS if key in types}
    if isinstance(keys.get("layer_types"), list) and "num_hidden_layers" in keys:
        del keys["layer_types"][keys["num_hidden_layers"] :]  # so that one key shortens a published config
    if family_of(config) in _TEXT_FAMILIES:
        keys[TEXT_CONFIG] = read_config(dict(text_part(config)))
    try:
        return config_class.from_dict(keys)
    except (StrictDataclassError, ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"transformers refuses this config: {' '.join(str(error).split())}") from None


def _declared_types(model_type: str) -> dict[str, tuple[Any, ...]]:
    from transformers import CONFIG_MAPPING

    return {field.name: get_args(field.type) or (field.type,) for field in fields(CONFIG_MAPPING[model_type])}


def _converted(key: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    """transformers' types are strict, and people write 6 for 6.0 and 4e3 for 4000."""
    kinds = set(allowed) - {NoneType}
    wanted: Any
    if key in _SIZES:
        wanted = Annotated[int, Field(gt=0, le=_SIZES[key])]
    elif key in HEAD_LAYER_COUNTS:
        wanted = NonNegativeInt
    elif key == "swiglu_limit":
        wanted = Annotated[FiniteFloat, Field(gt=0)]
    elif key == "rope_theta" or kinds in ({float}, {int, float}):
        wanted = FiniteFloat
    elif kinds in ({int}, {bool}):
        (wanted,) = kinds
    else:
        return value
    try:
        return TypeAdapter(wanted).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{key}: {error.errors()[0]['msg'].lower()}, not {reprlib.repr(value)}.") from None
