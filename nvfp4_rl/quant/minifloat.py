"""The two element types: 4-bit E2M1 and 8-bit E4M3. Both round to nearest, ties to even."""

import torch
from torch import Tensor

E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_MAX_BITS = 0x7E
FP32_MAX = torch.finfo(torch.float32).max

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_VALUES = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))
# Each byte's two FP32 values as one word, which is several times faster to look up than a row.
_BYTE_VALUES = torch.tensor([(low, high) for high in _E2M1_VALUES for low in _E2M1_VALUES]).view(torch.int64)[:, 0]
_FP32_EXPONENT = 0x7F800000


def round_e2m1(magnitudes: Tensor, stochastic: bool = False) -> Tensor:
    """Round non-negative FP32 values to E2M1 magnitudes: the nearest, or a neighbour that is right on average."""
    limited = magnitudes.clamp(max=E2M1_MAX)
    binade = (limited.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
    step = binade.clamp_(min=1.0).mul_(0.5)
    steps = limited.div_(step)
    rounded = steps.floor() + (torch.rand_like(steps) < steps.frac()) if stochastic else steps.round_()
    return rounded.mul_(step)


def pack_e2m1(values: Tensor, stochastic: bool = False) -> Tensor:
    """Round FP32 `[..., K]` to E2M1 codes, two to a byte with the even column in the low nibble."""
    magnitudes = round_e2m1(values.abs(), stochastic)
    # The index rises by 2 per unit up to 2, by 1 per unit up to 4, and by 1/2 per unit beyond.
    index = magnitudes.clamp(max=2.0) + (magnitudes + magnitudes.clamp(max=4.0)) * 0.5
    codes = index.to(torch.uint8) | ((values < 0).to(torch.uint8) << 3)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_e2m1(codes: Tensor) -> Tensor:
    """Return the FP32 values `[..., K]` of packed codes `[..., K/2]`."""
    words = _BYTE_VALUES.to(codes.device).index_select(0, codes.flatten().int())
    return words.view(torch.float32).view(*codes.shape[:-1], 2 * codes.shape[-1])


def round_e4m3(values: Tensor) -> Tensor:
    """Round to E4M3, saturating where a plain cast would give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def next_e4m3(values: Tensor, steps: int) -> Tensor:
    """Return the E4M3 values that lie `steps` above these, within 0 and the largest."""
    bits = values.to(torch.float8_e4m3fn).view(torch.uint8).int() + steps
    return bits.clamp(0, E4M3_MAX_BITS).to(torch.uint8).view(torch.float8_e4m3fn).float()


def divide(numerator: Tensor | float, denominator: Tensor | float, device: torch.device) -> Tensor:
    """Divide in FP32. With a Python number on either side, PyTorch may multiply by a reciprocal instead."""
    as_fp32 = {"dtype": torch.float32, "device": device}
    return torch.as_tensor(numerator, **as_fp32) / torch.as_tensor(denominator, **as_fp32)  # type: ignore[arg-type]


def encode_scale(amax: Tensor, peak: float) -> Tensor:
    """Return the factor that takes `amax` to `peak`, kept finite and non-zero."""
    scale = divide(peak, amax, amax.device).clamp(max=FP32_MAX)
    return scale.masked_fill(scale == 0, 1.0)


def per_row(amax: Tensor, rows: int) -> Tensor:
    """Repeat each entry of `amax` over its equal share of the rows."""
    return amax if len(amax) == rows else amax.repeat_interleave(rows // len(amax))
