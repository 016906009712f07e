"""NVFP4: E2M1 codes, an E4M3 scale for each 16 values, and an FP32 scale above those.

    value = code * block_scale * amax / (6 * bound)

Every operation below is one FP32 operation in the order of Transformer Engine's reference, so the
bytes are the same. Reordering a product changes them.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nvfp4_rl.quant.minifloat import (
    E2M1_MAX,
    FP32_MAX,
    divide,
    encode_scale,
    next_e4m3,
    pack_e2m1,
    per_row,
    round_e2m1,
    round_e4m3,
    unpack_e2m1,
)

BLOCK = 16
CACHED_VALUES = 1 << 18  # a CPU is several times faster on pieces that stay in its cache


@dataclass(frozen=True)
class NVFP4Tensor:
    """A quantized `[M, K]` matrix.

    Attributes:
        codes: uint8 `[M, K/2]`, the even column in the low nibble.
        scales: float8_e4m3fn `[M, K/16]`.
        amax: float32 largest magnitude of each equal run of rows: `[M]` per token, `[1]` per tensor.
        bound: the block scale that `amax` maps to. Decoding needs it.
    """

    codes: Tensor
    scales: Tensor
    amax: Tensor
    bound: int

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the `[M, K]` values, rounded once to `dtype`."""
        amax = per_row(self.amax, len(self.codes))
        factors = (self.scales.float() * amax[:, None]) * (1 / (E2M1_MAX * self.bound))
        return _scale_blocks(self.codes, factors, dtype)


@dataclass(frozen=True)
class NVFP4Scheme:
    """How block scales and codes are chosen."""

    four_over_six: Literal["mse", "mae"] | None = None
    bound: int = 448
    fast_error: bool = False
    block_rows: int = 1
    stochastic: bool = False
    search: bool = False  # also try the E4M3 neighbours of both scales of four-over-six

    @property
    def peak(self) -> float:
        """The product of code and block scale that stands for `amax`."""
        return E2M1_MAX * self.bound


@torch.no_grad()
def quantize(x: Tensor, scheme: NVFP4Scheme, per_token: bool = True) -> NVFP4Tensor:
    """Quantize `[M, K]` under each row's largest magnitude, or under that of them all."""
    amax = x.abs().amax(1).float()
    if not per_token:
        amax = amax.amax(0, keepdim=True) if len(x) else amax.new_zeros(1)
    return encode(x, amax, scheme)


def encode(x: Tensor, amax: Tensor, scheme: NVFP4Scheme) -> NVFP4Tensor:
    """Quantize `[M, K]` under the given `amax`, which has one entry for each equal run of rows."""
    step = _rows_at_a_time(x)
    pieces = zip(x.split(step), per_row(amax, len(x)).split(step), strict=True)
    codes, scales = zip(*(encode_rows(rows, row_amax, scheme) for rows, row_amax in pieces), strict=True)
    return NVFP4Tensor(torch.cat(codes), torch.cat(scales), amax, scheme.bound)


def unscaled(q: NVFP4Tensor) -> Tensor:
    """Return code times block scale in BF16, where these products are exact."""
    return _scale_blocks(q.codes, q.scales.float(), torch.bfloat16)


def _rows_at_a_time(x: Tensor) -> int:
    rows = len(x) if x.is_cuda else CACHED_VALUES // x.shape[1]
    return max(1, rows // BLOCK) * BLOCK


def encode_rows(
    x: Tensor, row_amax: Tensor, scheme: NVFP4Scheme, importance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return codes and block scales. In choosing a scale, each value's error counts by its `importance`."""
    blocks = x.float().unflatten(1, (-1, BLOCK))
    magnitudes = blocks.abs()
    block_max = magnitudes.amax(2)
    if scheme.block_rows > 1:
        block_max = block_max.unflatten(0, (-1, BLOCK)).amax(1).repeat_interleave(BLOCK, 0)
    amax = row_amax[:, None]
    gain = encode_scale(amax, scheme.peak)

    if scheme.four_over_six is None:
        scales = round_e4m3(block_max * (gain * (1 / E2M1_MAX))).float()
    else:
        target = divide(block_max, E2M1_MAX, x.device) * gain
        six, four = round_e4m3(target).float(), round_e4m3(target * 1.5).float()
        neighbours = [next_e4m3(each, step) for each in (six, four) for step in (-1, 1)] if scheme.search else []
        scales = six
        least = _block_error(magnitudes, six, amax, gain, scheme, importance)
        for candidate in (four, *neighbours):  # a tie goes to the earlier one
            error = _block_error(magnitudes, candidate, amax, gain, scheme, importance)
            scales = torch.where(error < least, candidate, scales)
            least = torch.where(error < least, error, least)
    codes = pack_e2m1(blocks * _multiplier(scales, gain), scheme.stochastic)
    return codes.flatten(1), scales.to(torch.float8_e4m3fn)


def _multiplier(scales: Tensor, gain: Tensor) -> Tensor:
    """Return the factor from a block's values to its codes."""
    step = scales * divide(1.0, gain, gain.device)
    return divide(1.0, step, gain.device).clamp(max=FP32_MAX)[..., None]


def _block_error(
    magnitudes: Tensor, scales: Tensor, amax: Tensor, gain: Tensor, scheme: NVFP4Scheme, importance: Tensor | None
) -> Tensor:
    decoded = round_e2m1(magnitudes * _multiplier(scales, gain)).mul_(scales[..., None])
    if scheme.fast_error:
        difference = decoded.sub_(magnitudes * gain[..., None])
    else:
        difference = divide(decoded.mul_(amax[..., None]), scheme.peak, gain.device).sub_(magnitudes)
    terms = difference.square_() if scheme.four_over_six == "mse" else difference.abs_()
    if importance is not None:
        terms.mul_(importance.reshape_as(terms))

    # Near-ties are decided by the order of these sums: left to right, then a tile's rows by halving.
    error, *later_terms = terms.unbind(2)
    for term in later_terms:
        error = error + term
    if scheme.block_rows == 1:
        return error
    error = error.unflatten(0, (-1, BLOCK))
    while error.shape[1] > 1:
        error = torch.add(*error.chunk(2, dim=1))
    return error[:, 0].repeat_interleave(BLOCK, 0)


def _scale_blocks(codes: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    blocks = codes.new_empty(*factors.shape, BLOCK, dtype=dtype)
    step = _rows_at_a_time(codes)
    for out, some_codes, some_factors in zip(*(x.split(step) for x in (blocks, codes, factors)), strict=True):
        out.copy_(unpack_e2m1(some_codes).view(out.shape).mul_(some_factors[..., None]))
    return blocks.flatten(1)
