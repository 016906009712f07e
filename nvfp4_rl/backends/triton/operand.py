"""From BF16 rows straight to an NVFP4 GEMM's operand, for the sampler, which keeps nothing for a backward.

It gives the bits of `swiglu`, `quantize` and `gemm_operand` in turn, from the same functions.
Without a scheme it leaves out the quantizing.
"""

from typing import TypeGuard

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import RowWeights, Scaled
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.backends.triton.quantize import block_maxima, block_scales, has_kernel, max_or_nan, store_packed, unscaled
from nvfp4_rl.backends.triton.swiglu import activate, clamp_constants
from nvfp4_rl.families.spec import Clamp
from nvfp4_rl.quant.formats import Scheme
from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme

_FEW_ROWS = 64
_WIDEST_PIECE = 3072


def takes(scheme: Scheme | None) -> TypeGuard[NVFP4Scheme | None]:
    return scheme is None or (isinstance(scheme, NVFP4Scheme) and has_kernel(scheme))


def quantized_operand(
    x: Tensor, source: Tensor | None, scheme: NVFP4Scheme | None, weights: RowWeights, packed: bool
) -> Scaled:
    return _launch(Scaled(x.contiguous()), source, scheme, weights, packed, gated=False)


def activated_operand(
    gate_up: Scaled, scheme: NVFP4Scheme | None, weights: RowWeights, packed: bool, clamp: Clamp | None = None
) -> Scaled:
    return _launch(gate_up, None, scheme, weights, packed, gated=True, clamp=clamp)


def _launch(
    x: Scaled,
    source: Tensor | None,
    scheme: NVFP4Scheme | None,
    weights: RowWeights,
    packed: bool,
    gated: bool,
    clamp: Clamp | None = None,
) -> Scaled:
    rows = len(weights.expert)
    width = x.values.shape[1] // 2 if gated else x.values.shape[1]
    packed &= scheme is not None
    size, dtype = (width // 2 + width // BLOCK, torch.uint8) if packed else (width, x.values.dtype)
    out = Scaled(x.values.new_empty(rows, size, dtype=dtype), x.values.new_empty(rows, dtype=torch.float32))
    pieces = _pieces(width) if rows <= _FEW_ROWS else 1
    blocks = triton.next_power_of_2(width // pieces // BLOCK)
    _operand_kernel[(rows, pieces)](
        x_ptr=x.values,
        x_scale_ptr=x.row_scale,
        source_ptr=source,
        weight_ptr=weights.outer_scale,
        expert_ptr=weights.expert,
        out_ptr=out.values,
        row_scale_ptr=out.row_scale,
        GATED=gated,
        **clamp_constants(clamp),
        PACKED=packed,
        WIDTH=width,
        PIECES=pieces,
        BLOCKS=blocks,
        PEAK=scheme and scheme.peak,
        ERROR=scheme and (scheme.four_over_six or "none"),
        SEARCH=scheme and scheme.search,
        num_warps=min(max(blocks // 32, 1), 8),
        enable_fp_fusion=False,
        launch_pdl=can_overlap(),
    )
    return out


def _pieces(width: int) -> int:
    """Return among how many programs a row is shared. With few rows, a wide one would keep the whole card waiting."""
    fewest = triton.cdiv(width, _WIDEST_PIECE)
    return next((count for count in range(fewest, 2 * fewest + 1) if width % (count * 64) == 0), 1)


@triton.jit
def _operand_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
    PACKED: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PEAK: tl.constexpr,
    ERROR: tl.constexpr,
    SEARCH: tl.constexpr,
) -> None:
    await_inputs(IS_BRIEF=GATED)  # the first GEMM must not start before the rows are sorted
    row = tl.program_id(0).to(tl.int64)
    source = row if source_ptr is None else tl.load(source_ptr + row).to(tl.int64)
    weight = tl.load(weight_ptr + tl.load(expert_ptr + row))
    x_scale = 1.0 if x_scale_ptr is None else tl.load(x_scale_ptr + source)
    PIECE: tl.constexpr = WIDTH // PIECES
    first = tl.program_id(1) * PIECE
    block = tl.arange(0, BLOCKS)[:, None]
    inside = block < PIECE // 16
    column = block * 16 + tl.arange(0, 8)
    starts = x_ptr + source * (2 * WIDTH if GATED else WIDTH) + column
    left, right = _halves(starts + first, inside, x_scale, GATED, WIDTH, LIMIT, SHARPNESS)
    if PEAK is not None:
        block_max = block_maxima(left, right)
        largest = block_max
        for other in tl.static_range(1, PIECES):  # the token's scale needs the whole row
            others = starts + (tl.program_id(1) + other) % PIECES * PIECE
            halves = _halves(others, inside, x_scale, GATED, WIDTH, LIMIT, SHARPNESS)
            largest = max_or_nan(largest, block_maxima(*halves))
        amax = tl.reduce(largest, 0, max_or_nan)
        scale, multiplier = block_scales(left, right, block_max, amax, (1.0, 1.0), PEAK, ERROR, SEARCH)
        left, right, weight = left * multiplier, right * multiplier, (amax * (1 / PEAK)) * weight
        if not PACKED:
            left, right = unscaled(left, scale), unscaled(right, scale)
    if PACKED:
        out = out_ptr + row * (WIDTH // 2 + WIDTH // 16)
        words = out.to(tl.pointer_type(tl.int32)) + first // 8
        store_packed(words, out + (WIDTH // 2 + first // 16), left, right, scale, PIECE)
    else:
        tl.store(out_ptr + row * WIDTH + first + column, left, inside)
        tl.store(out_ptr + row * WIDTH + first + column + 8, right, inside)
    tl.store(row_scale_ptr + row, weight)


@triton.jit
def _halves(
    starts: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
) -> tl.tuple:
    """Return the first 8 values of each block, and the last 8."""
    halves: tl.tuple = ()
    for half in tl.static_range(2):
        x = tl.load(starts + 8 * half, inside, 0.0)
        if GATED:
            up = tl.load(starts + 8 * half + WIDTH, inside, 0.0)
            x = activate(x.to(tl.float32) * scale, up.to(tl.float32) * scale, LIMIT, SHARPNESS).to(x.dtype)
        halves += (x.to(tl.float32),)
    return halves
