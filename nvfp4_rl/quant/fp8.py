"""FP8: E4M3 codes under one FP32 scale, so that `value = code * amax / 448`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nvfp4_rl.quant.minifloat import E4M3_MAX, encode_scale, per_row, round_e4m3

# Of a scale that is a power of two. Kernels hold it in BF16 at 2^120 times its value, so values saturate at 57,344.
LEAST_EXPONENT, GREATEST_EXPONENT = -100, 7


@dataclass(frozen=True)
class FP8Tensor:
    codes: Tensor  # float8_e4m3fn [M, K]
    amax: Tensor  # float32, one entry for each equal run of rows

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        factors = per_row(self.amax, len(self.codes)) * (1 / E4M3_MAX)
        return (self.codes.float() * factors[:, None]).to(dtype)


@dataclass(frozen=True)
class FP8Scheme:
    peak: float = E4M3_MAX


def encode(x: Tensor, amax: Tensor) -> FP8Tensor:
    """Quantize `[M, K]` under the given `amax`."""
    gain = encode_scale(per_row(amax, len(x)), E4M3_MAX)
    return FP8Tensor(round_e4m3(x.float() * gain[:, None]), amax)


def by_powers_of_two(x: Tensor) -> FP8Tensor:
    """Quantize each row of `[M, K]` under the least power of two that holds it. The values are then exact in BF16."""
    fraction, exponent = torch.frexp(x.abs().amax(1).float())
    exponent = (exponent - 9 + (fraction > E4M3_MAX / 2**9)).clamp(LEAST_EXPONENT, GREATEST_EXPONENT)
    return encode(x, E4M3_MAX * ((exponent + 127) << 23).view(torch.float32))
