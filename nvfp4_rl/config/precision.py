"""The `precision` section, and the selectors that it shares with `model.freeze`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from nvfp4_rl.config.fields import Section, Whole
from nvfp4_rl.config.yaml_text import guess_types

Format = Literal["bf16", "fp8", "nvfp4"]

LAYER_RANGE = re.compile(
    r"(?P<end>first|last)\s*(?P<amount>\d+(\.\d+)?(?=\s*%)|\d+)\s*(?P<percent>%)?|(?P<low>\d+)(\s*-\s*(?P<high>\d+))?"
)


class Selector(Section):
    """Modules by name, by layer, or by both."""

    match: str | None = None
    """A pattern over Hugging Face names, with `*` and `?`. It also selects all that lies under a match."""
    layers: str | None = None
    """`3`, `0-3`, `first 2`, `last 15%`, or several of these with commas. A share is rounded down, to at least 1."""

    @field_validator("layers", mode="before")
    @classmethod
    def _check_layers(cls, value: Any) -> Any:
        if value is None:
            return None
        text = (", ".join(map(str, value)) if isinstance(value, list) else str(value)).lower()
        if not all(LAYER_RANGE.fullmatch(part.strip()) for part in text.split(",")):
            raise ValueError(f"expected layers such as '3', '0-3', 'first 2' or 'last 15%', not '{text}'")
        return text

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if self.match is None and self.layers is None:
            raise ValueError("needs 'match', 'layers' or both")
        return self

    def __str__(self) -> str:
        return ", ".join(f"{key}: {getattr(self, key)}" for key in Selector.model_fields if getattr(self, key))


class Override(Selector):
    format: Format
    """The format of the selected modules."""


class Bounds(Section):
    weights: Annotated[Literal[256, 448], Whole] = 256
    """The scale of the block that has a weight's largest value. Without four-over-six it is always 448."""
    activations: Annotated[Literal[256, 448], Whole] = 256
    """The same for activations."""


def _off_is_none(value: Any) -> Any:
    return "none" if value is None or guess_types(value) is False else value


class Precision(Section):
    experts: Format = "nvfp4"
    """The format of the routed experts' weights and inputs."""
    attention: Literal["bf16", "fp8"] = "bf16"
    """The format of the weights of attention's projections. Their inputs stay BF16."""
    cache: Literal["bf16", "fp8"] = "bf16"
    """The format of keys and values, in the sampler's cache and in the trainer alike."""
    activations: Literal["quantized", "bf16"] = "quantized"
    """`bf16` leaves the experts' inputs alone, and quantizes only their weights."""
    activation_scale: Literal["token", "tensor"] = "token"
    """One FP32 scale for each token, or one for a whole batch, which cannot be exact."""
    four_over_six: Annotated[Literal["none", "mse", "mae"], BeforeValidator(_off_is_none)] = "mse"
    """Map each block's maximum to 4 or to 6, whichever has less of this error."""
    scale_search: Annotated[Literal["none", "weights", "all"], BeforeValidator(_off_is_none)] = "none"
    """Try [six scales](precision.md#less-error-in-the-same-bytes) for each block, of weights or of all values."""
    bound: Bounds = Bounds()
    weight_block: Literal["1x16", "16x16"] = "1x16"
    """The weights that share a block scale. 16x16 runs in plain PyTorch, which is slow."""
    backward: Literal["dequantized", "original", "quantized"] = "dequantized"
    """BF16 GEMMs on the operands that the forward used, or on their originals. `quantized` is NVFP4, and slow."""
    hadamard: bool = False
    """With `backward: quantized`, rotate the weight gradient's operands before quantizing them."""
    stochastic_rounding: bool = False
    """With `backward: quantized`, round gradients stochastically."""
    weight_decay: bool = False
    """Whether `optimizer.weight_decay` also applies to quantized weights."""
    overrides: list[Override] = []
    """Exceptions to `experts` and `attention`. The first match wins."""

    @property
    def quantizes_activations(self) -> bool:
        """Keys and values count too."""
        formats = {self.experts, *(each.format for each in self.overrides)}
        return self.cache == "fp8" or (self.activations == "quantized" and formats != {"bf16"})


BF16 = Precision(experts="bf16")
