"""`quant/weight_search.py` as one kernel, operation for operation. A thread walks along one row of weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.triton.quantize import (
    block_maxima,
    block_scales,
    columns_of,
    e4m3_bits,
    encode_scale,
    pack_e2m1,
    unscaled,
)
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme, NVFP4Tensor

_WARPS = 2
_ROWS = 32 * _WARPS


def quantize(x: Tensor, scheme: NVFP4Scheme, profile: Tensor) -> NVFP4Tensor:
    experts = len(profile)
    rows = len(x) // experts
    x = x.contiguous()
    q = formats.empty(len(x), x.shape[1], experts, scheme, x.device)
    assert isinstance(q, NVFP4Tensor)
    q.amax.copy_(formats.amax_of_runs(x, experts))
    _search_kernel[(triton.cdiv(rows, _ROWS), experts)](
        x_ptr=x,
        profile_ptr=profile.contiguous(),
        amax_ptr=q.amax,
        words_ptr=q.codes.view(torch.int32),
        scales_ptr=q.scales.view(torch.uint8),
        rows=rows,
        ROWS=_ROWS,
        BLOCKS=profile.shape[1],
        PEAK=scheme.peak,
        ERROR=scheme.four_over_six,
        num_warps=_WARPS,
        enable_fp_fusion=False,
    )
    return q


@triton.jit(do_not_specialize=["rows"])
def _search_kernel(
    x_ptr: tl.tensor,
    profile_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    PEAK: tl.constexpr,
    ERROR: tl.constexpr,
) -> None:
    """As in `quantize.py`, 16 values are held as a left and a right half."""
    expert = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = row < rows
    half = tl.arange(0, 8)[None, :]
    amax = tl.load(amax_ptr + expert)
    step = tl.div_rn(1.0, encode_scale(amax, PEAK))
    carried = (tl.zeros((ROWS, 8), tl.float32), tl.zeros((ROWS, 8), tl.float32))
    for block in range(BLOCKS):
        place = (expert * rows + row) * BLOCKS + block
        left = tl.load(x_ptr + place[:, None] * 16 + half, inside[:, None], 0.0).to(tl.float32)
        right = tl.load(x_ptr + place[:, None] * 16 + 8 + half, inside[:, None], 0.0).to(tl.float32)
        importance_ptr = profile_ptr + (expert * BLOCKS + block) * (33 * 16) + half
        spread_ptr = importance_ptr + 16
        correction_ptr = spread_ptr + 16 * 16

        wanted_left, wanted_right = _add_product((left, right), carried, correction_ptr)
        block_max = block_maxima(wanted_left, wanted_right)
        importance = (tl.load(importance_ptr), tl.load(importance_ptr + 8))
        scale, multiplier = block_scales(wanted_left, wanted_right, block_max, amax, importance, PEAK, ERROR, True)
        scaled_left, scaled_right = wanted_left * multiplier, wanted_right * multiplier
        tl.store(words_ptr + 2 * place, pack_e2m1(scaled_left), inside)
        tl.store(words_ptr + 2 * place + 1, pack_e2m1(scaled_right), inside)
        tl.store(scales_ptr + place, e4m3_bits(scale), inside)

        error = (left - unscaled(scaled_left, scale) * step, right - unscaled(scaled_right, scale) * step)
        carried = _add_product(carried, error, spread_ptr)


@triton.jit
def _add_product(total: tl.tuple, halves: tl.tuple, matrix_ptr: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return `total + halves @ matrix`. The pointers are to the first half of the 16 x 16 matrix's first row."""
    left, right = total
    for half in tl.static_range(2):
        columns = columns_of(halves[half])
        for number in tl.static_range(8):
            row_ptr = matrix_ptr + (8 * half + number) * 16
            left += columns[number][:, None] * tl.load(row_ptr)
            right += columns[number][:, None] * tl.load(row_ptr + 8)
    return left, right
