"""From a format in the policy to the quantizers that implement it."""

from dataclasses import dataclass

from nvfp4_rl.config.precision import Format, Precision
from nvfp4_rl.quant.formats import Scheme
from nvfp4_rl.quant.fp8 import FP8Scheme
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme


@dataclass(frozen=True)
class Quantization:
    """How one expert projection is quantized."""

    weights: Scheme
    activations: Scheme
    per_token: bool
    backward: str


def quantization(format: Format, precision: Precision) -> Quantization | None:
    def scheme(bound: int) -> Scheme:
        if format == "fp8":
            return FP8Scheme()
        return (
            NVFP4Scheme()
            if precision.four_over_six == "none"
            else NVFP4Scheme(precision.four_over_six, bound)
        )

    if format == "bf16":
        return None
    bound, per_token = precision.bound, precision.activation_scale == "token"
    return Quantization(scheme(bound.weights), scheme(bound.activations), per_token, precision.backward)
