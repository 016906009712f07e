"""A config's rotary embedding. Scaled frequencies are those of transformers' own functions."""

import reprlib
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.spec import Rope

_SCALINGS = ("linear", "yarn", "llama3")  # the others change with a sequence's length, and so with later tokens
_POSITIVE = ("rope_theta", "factor", "original_max_position_embeddings", "attention_factor")


def read_rope(config: Any, rotates_a_part: bool) -> Rope:
    parameters = config.rope_parameters
    _check_numbers(parameters)
    theta = float(parameters["rope_theta"])
    share = parameters.get("partial_rotary_factor", 1.0)
    if share != 1 and not rotates_a_part:
        raise UserError(f"partial_rotary_factor is {share!r}; only 1.0 is supported.")
    if share not in (1, 0.5, 0.25):
        raise UserError(f"partial_rotary_factor is {share!r}; only 1, 0.5 and 0.25 are supported.")
    kind = parameters["rope_type"]
    if kind == "default":
        return Rope(theta, share)
    if kind not in _SCALINGS:
        raise UserError(f"rope_type is {kind!r}; supported are default, {', '.join(_SCALINGS)}.")

    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    try:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"transformers cannot scale the rotary embedding by {parameters}: {error}.") from None
    return Rope(theta, share, tuple(frequencies.tolist()), amplitude)


def _check_numbers(parameters: dict[str, Any]) -> None:
    """transformers only warns of these."""
    for key, value in parameters.items():
        if value is not None and (key in _POSITIVE or isinstance(value, float)):
            least, kind = (0, "positive") if key in _POSITIVE else (None, "finite")
            try:
                TypeAdapter(Annotated[float, Field(gt=least, allow_inf_nan=False)]).validate_python(value)
            except ValidationError:
                raise UserError(f"the rotary {key} must be a {kind} number, not {reprlib.repr(value)}.") from None


def max_positions(config: Any) -> int:
    """Qwen's instructions for YaRN leave `max_position_embeddings` at its unscaled value."""
    parameters = config.rope_parameters
    if parameters["rope_type"] == "yarn" and parameters["factor"]:
        scaled = int(parameters["factor"] * parameters["original_max_position_embeddings"])
        return max(scaled, config.max_position_embeddings)
    return config.max_position_embeddings
