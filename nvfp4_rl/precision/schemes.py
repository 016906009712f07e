"""From a format in the policy to the quantizers that implement it."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from nvfp4_rl.config.precision import Format, Precision
from nvfp4_rl.quant.formats import Scheme
from nvfp4_rl.quant.fp8 import FP8Scheme
from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme
from nvfp4_rl.quant.pretraining import QuantizedBackward


@dataclass(frozen=True)
class Quantization:
    """How one expert projection is quantized."""

    weights: Scheme
    activations: Scheme | None  # or they stay BF16
    per_token: bool
    backward: Literal["dequantized", "original"] | QuantizedBackward


def weighing(scheme: Scheme, profile: Tensor | None) -> tuple[Scheme, Tensor | None]:
    """Return the scheme and the profile to quantize a weight with. A search that is blind to its inputs does harm."""
    if not (isinstance(scheme, NVFP4Scheme) and scheme.search):
        return scheme, None
    return replace(scheme, search=profile is not None), profile


def quantization(format: Format, precision: Precision) -> Quantization | None:
    if format == "bf16":
        return None
    per_token = precision.activation_scale == "token"
    mode = precision.backward
    weights_only = precision.activations == "bf16"
    if format == "fp8":
        assert mode != "quantized", "the policy refuses this"
        return Quantization(FP8Scheme(), None if weights_only else FP8Scheme(), per_token, mode)

    def scheme(bound: int, block_rows: int, search: bool) -> NVFP4Scheme:
        if precision.four_over_six == "none":
            return NVFP4Scheme(block_rows=block_rows)
        return NVFP4Scheme(precision.four_over_six, bound, block_rows=block_rows, search=search)

    block_rows = BLOCK if precision.weight_block == "16x16" else 1
    weights = scheme(precision.bound.weights, block_rows, precision.scale_search != "none")
    quantized = QuantizedBackward(weights, precision.hadamard, precision.stochastic_rounding)
    activations = None if weights_only else scheme(precision.bound.activations, 1, precision.scale_search == "all")
    return Quantization(weights, activations, per_token, quantized if mode == "quantized" else mode)
