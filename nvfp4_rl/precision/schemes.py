"""From a format in the policy to the quantizers that implement it."""

from dataclasses import dataclass
from typing import Literal

from nvfp4_rl.config.precision import Format, Precision
from nvfp4_rl.quant.formats import Scheme
from nvfp4_rl.quant.fp8 import FP8Scheme
from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme
from nvfp4_rl.quant.pretraining import QuantizedBackward


@dataclass(frozen=True)
class Quantization:
    """How one expert projection is quantized."""

    weights: Scheme
    activations: Scheme
    per_token: bool
    backward: Literal["dequantized", "original"] | QuantizedBackward


def quantization(format: Format, precision: Precision) -> Quantization | None:
    if format == "bf16":
        return None
    per_token = precision.activation_scale == "token"
    mode = precision.backward
    if format == "fp8":
        assert mode != "quantized", "the policy refuses this"
        return Quantization(FP8Scheme(), FP8Scheme(), per_token, mode)

    def scheme(bound: int, block_rows: int) -> NVFP4Scheme:
        if precision.four_over_six == "none":
            return NVFP4Scheme(block_rows=block_rows)
        return NVFP4Scheme(precision.four_over_six, bound, block_rows=block_rows)

    weights = scheme(precision.bound.weights, BLOCK if precision.weight_block == "16x16" else 1)
    quantized = QuantizedBackward(weights, precision.hadamard, precision.stochastic_rounding)
    activations = scheme(precision.bound.activations, 1)
    return Quantization(weights, activations, per_token, quantized if mode == "quantized" else mode)
