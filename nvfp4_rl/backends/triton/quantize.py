"""One fused kernel from a row to its token scale, block scales and packed codes, and one to the values of those.

They repeat `quant/nvfp4.py` operation for operation. Floating-point fusion is off, since a fused
multiply-add would round differently.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.triton.dequantize import widen
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.minifloat import E4M3_MAX_BITS
from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme, NVFP4Tensor

_FP32_MAX = tl.constexpr(3.4028234663852886e38)
_E4M3_MAX_BITS = tl.constexpr(E4M3_MAX_BITS)
_E4M3_NAN = tl.constexpr(480.0)  # the value that its bits would have
_WIDEST = 16384  # a program holds its row in registers


def has_kernel(scheme: Scheme) -> bool:
    return not (isinstance(scheme, NVFP4Scheme) and (scheme.fast_error or scheme.stochastic or scheme.block_rows > 1))


def quantize(x: Tensor, scheme: Scheme, runs: int | None) -> Quantized:
    rows, columns = x.shape
    x = x.contiguous()
    q = formats.empty(rows, columns, runs or rows, scheme, x.device)
    if runs:
        q.amax.copy_(formats.amax_of_runs(x, runs))
    blocks = triton.next_power_of_2(columns // BLOCK)
    options = {
        "rows_per_amax": rows // len(q.amax),
        "AMAX_GIVEN": runs is not None,
        "WIDTH": columns,
        "num_warps": _warps(blocks),
        "enable_fp_fusion": False,
    }
    if isinstance(q, NVFP4Tensor) and isinstance(scheme, NVFP4Scheme):
        codes = q.codes.view(torch.int32)
        scales = q.scales.view(torch.uint8)
        error = scheme.four_over_six or "none"
        _nvfp4_kernel[(rows,)](
            x_ptr=x,
            codes_ptr=codes,
            scales_ptr=scales,
            amax_ptr=q.amax,
            BLOCKS=blocks,
            PEAK=scheme.peak,
            ERROR=error,
            SEARCH=scheme.search,
            **options,
        )
    else:
        _fp8_kernel[(rows,)](
            x_ptr=x, codes_ptr=q.codes.view(torch.uint8), amax_ptr=q.amax, LANES=blocks * BLOCK, **options
        )
    return q


def quantize_any_width(x: Tensor, scheme: NVFP4Scheme, per_token: bool) -> NVFP4Tensor:
    pieces, runs = _in_pieces(x, per_token)
    q = quantize(pieces, scheme, runs)
    assert isinstance(q, NVFP4Tensor)
    return NVFP4Tensor(q.codes.view(len(x), -1), q.scales.view(len(x), -1), q.amax, q.bound)


def fake_quantize(x: Tensor, scheme: NVFP4Scheme, per_token: bool) -> Tensor:
    """Return what `quantize_any_width` gives, dequantized to the type of `x`."""
    pieces, runs = _in_pieces(x, per_token)
    rows, columns = pieces.shape
    out = x.new_empty(x.shape)
    blocks = triton.next_power_of_2(columns // BLOCK)
    _fake_kernel[(rows,)](
        x_ptr=pieces,
        out_ptr=out,
        amax_ptr=formats.amax_of_runs(pieces, runs) if runs else None,
        rows_per_amax=rows // (runs or rows),
        AMAX_GIVEN=runs is not None,
        WIDTH=columns,
        BLOCKS=blocks,
        PEAK=scheme.peak,
        ERROR=scheme.four_over_six or "none",
        SEARCH=scheme.search,
        num_warps=_warps(blocks),
        enable_fp_fusion=False,
    )
    return out


def _in_pieces(x: Tensor, per_token: bool) -> tuple[Tensor, int | None]:
    """Return rows that fit a program, and how many runs of them have an `amax`, unless each has its own."""
    pieces = x.contiguous().view(-1, _piece_width(x.shape[1]))
    if not per_token:
        return pieces, 1
    return pieces, None if len(pieces) == len(x) else len(x)


@cache
def _piece_width(width: int) -> int:
    return next(piece for piece in range(min(width, _WIDEST), 0, -BLOCK) if width % piece == 0)


def _warps(blocks: int) -> int:
    return min(max(blocks // 64, 1), 8)


@triton.jit(do_not_specialize=["rows_per_amax"])
def _nvfp4_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    rows_per_amax: tl.tensor,
    AMAX_GIVEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    PEAK: tl.constexpr,
    ERROR: tl.constexpr,
    SEARCH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    left, right = _load_halves(x_ptr + row * WIDTH, WIDTH, BLOCKS)
    block_max = block_maxima(left, right)
    amax = _row_amax(block_max, amax_ptr, row, rows_per_amax, AMAX_GIVEN)
    scale, multiplier = block_scales(left, right, block_max, amax, (1.0, 1.0), PEAK, ERROR, SEARCH)
    scale = tl.where(amax == amax, scale, _E4M3_NAN)  # PyTorch's clamps keep a NaN, which our minima drop
    codes_row, scales_row = codes_ptr + row * (WIDTH // 8), scales_ptr + row * (WIDTH // 16)
    store_packed(codes_row, scales_row, left * multiplier, right * multiplier, scale, WIDTH)


@triton.jit(do_not_specialize=["rows_per_amax"])
def _fake_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    rows_per_amax: tl.tensor,
    AMAX_GIVEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    PEAK: tl.constexpr,
    ERROR: tl.constexpr,
    SEARCH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    left, right = _load_halves(x_ptr + row * WIDTH, WIDTH, BLOCKS)
    block_max = block_maxima(left, right)
    amax = _row_amax(block_max, amax_ptr, row, rows_per_amax, AMAX_GIVEN)
    scale, multiplier = block_scales(left, right, block_max, amax, (1.0, 1.0), PEAK, ERROR, SEARCH)
    factor = (scale * amax) * (1 / PEAK)
    starts, inside = _left_halves(out_ptr + row * WIDTH, WIDTH, BLOCKS)
    tl.store(starts, unscaled(left * multiplier, factor), inside)
    tl.store(starts + 8, unscaled(right * multiplier, factor), inside)


@triton.jit(do_not_specialize=["rows_per_amax"])
def _fp8_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    rows_per_amax: tl.tensor,
    AMAX_GIVEN: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, LANES)
    x = tl.load(x_ptr + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    amax = _row_amax(tl.abs(x), amax_ptr, row, rows_per_amax, AMAX_GIVEN)
    scaled = x * encode_scale(amax, 448.0)
    tl.store(codes_ptr + row * WIDTH + column, e4m3_codes(scaled), column < WIDTH)


@triton.jit
def _left_halves(row_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the addresses of each block's first 8 values, and their mask."""
    block = tl.arange(0, BLOCKS)[:, None]
    return row_ptr + block * 16 + tl.arange(0, 8), block < WIDTH // 16


@triton.jit
def _load_halves(row_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two loads of 8 leave a whole block in one thread, so nothing but the row's maximum crosses threads."""
    starts, inside = _left_halves(row_ptr, WIDTH, BLOCKS)
    return tl.load(starts, inside, 0.0).to(tl.float32), tl.load(starts + 8, inside, 0.0).to(tl.float32)


@triton.jit
def block_maxima(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """`left` and `right` are the `[blocks, 8]` halves of each block."""
    return tl.reduce(max_or_nan(tl.abs(left), tl.abs(right)), 1, max_or_nan)


@triton.jit
def block_scales(
    left: tl.tensor,
    right: tl.tensor,
    block_max: tl.tensor,
    amax: tl.tensor,
    importance: tl.tuple,
    PEAK: tl.constexpr,
    ERROR: tl.constexpr,
    SEARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each block's scale, and the factor that takes its values to the range of the codes.

    `importance` weighs the errors of the left and of the right values.
    """
    gain = encode_scale(amax, PEAK)
    step = tl.div_rn(1.0, gain)
    if ERROR == "none":
        scale = _round_e4m3(block_max * (gain * (1 / 6)))
    else:
        target = tl.div_rn(block_max, 6.0) * gain
        six, four = _round_e4m3(target), _round_e4m3(target * 1.5)
        scales: tl.tuple = (six, four)
        if SEARCH:
            scales = (six, four, _next_e4m3(six, -1), _next_e4m3(six, 1), _next_e4m3(four, -1), _next_e4m3(four, 1))
        if (amax > 2.0**-60) & (amax < 2.0**60):
            scale = _best_scale((left, right), importance, scales, step, amax, PEAK, ERROR, True)
        else:
            scale = _best_scale((left, right), importance, scales, step, amax, PEAK, ERROR, False)
    return scale, _multiplier(scale, step)


@triton.jit
def store_packed(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store one row, whose values are in the range of the codes already. Under a NaN scale the codes are 0."""
    block = tl.arange(0, scale.shape[0])
    inside = block < WIDTH // 16
    is_number = scale != _E4M3_NAN
    words = tl.join(tl.where(is_number, pack_e2m1(left), 0), tl.where(is_number, pack_e2m1(right), 0))
    tl.store(words_ptr + block[:, None] * 2 + tl.arange(0, 2), words, inside[:, None])
    tl.store(scales_ptr + block, e4m3_bits(scale), inside)


@triton.jit
def unscaled(scaled: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return code times block scale, for values that are in the range of the codes."""
    return _round_e2m1(tl.abs(scaled)) * tl.where(scaled < 0, -1.0, 1.0) * scale[:, None]


@triton.jit
def max_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _row_amax(
    magnitudes: tl.tensor, amax_ptr: tl.tensor, row: tl.tensor, rows_per_amax: tl.tensor, GIVEN: tl.constexpr
) -> tl.tensor:
    if GIVEN:
        amax = tl.load(amax_ptr + row.to(tl.int32) // rows_per_amax)
    else:
        amax = tl.reduce(magnitudes, 0, max_or_nan)
        if amax_ptr is not None:
            tl.store(amax_ptr + row, amax)
    return amax


@triton.jit
def encode_scale(amax: tl.tensor, PEAK: tl.constexpr) -> tl.tensor:
    gain = tl.minimum(tl.div_rn(PEAK, amax), _FP32_MAX)
    return tl.where(gain == 0, 1.0, gain)


@triton.jit
def _multiplier(scale: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.div_rn(1.0, scale * step), _FP32_MAX)[:, None]


@triton.jit
def _round(magnitude: tl.tensor, LARGEST: tl.constexpr, NORMAL: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Round to `BITS` mantissa bits, by adding a number so large that FP32 itself drops the rest."""
    limited = tl.minimum(magnitude, LARGEST)
    binade = (limited.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    unit = tl.maximum(binade, NORMAL)  # its products are exact, so fusing them changes no bit
    return tl.fma(unit, -(2.0 ** (23 - BITS)), tl.fma(unit, 2.0 ** (23 - BITS), limited))


@triton.jit
def _round_e2m1(magnitude: tl.tensor) -> tl.tensor:
    return _round(magnitude, 6.0, 1.0, 1)


@triton.jit
def _round_e4m3(magnitude: tl.tensor) -> tl.tensor:
    return _round(magnitude, 448.0, 2.0**-6, 3)


@triton.jit
def e4m3_bits(rounded: tl.tensor) -> tl.tensor:
    """Align the format's smallest exponent with FP32's, which leaves its bits in FP32's top bits."""
    return ((rounded * 2.0**-120).to(tl.int32, bitcast=True) >> 20).to(tl.uint8)


@triton.jit
def e4m3_codes(scaled: tl.tensor) -> tl.tensor:
    sign = (scaled.to(tl.int32, bitcast=True) >> 24) & 0x80
    return e4m3_bits(_round_e4m3(tl.abs(scaled))) | sign.to(tl.uint8)


@triton.jit
def _next_e4m3(rounded: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    return widen(tl.minimum(tl.maximum(e4m3_bits(rounded).to(tl.int32) + STEPS, 0), _E4M3_MAX_BITS), 8, 3)


@triton.jit
def pack_e2m1(scaled: tl.tensor) -> tl.tensor:
    """Return one 32-bit word of codes for each row of 8 values."""
    index = (_round_e2m1(tl.abs(scaled)) * 2.0**-126).to(tl.int32, bitcast=True) >> 22
    return tl.sum(tl.where(scaled < 0, index | 8, index) << (tl.arange(0, 8) * 4), 1)


@triton.jit
def _best_scale(
    halves: tl.tuple,
    importance: tl.tuple,
    scales: tl.tuple,
    step: tl.tensor,
    amax: tl.tensor,
    PEAK: tl.constexpr,
    ERROR: tl.constexpr,
    MODERATE: tl.constexpr,
) -> tl.tensor:
    """A tie goes to the earlier of `scales`."""
    best = scales[0]
    least = tl.zeros_like(best)
    for number in tl.static_range(len(scales)):
        error = tl.zeros_like(best)
        for half in tl.static_range(2):
            terms = _errors(tl.abs(halves[half]), scales[number], step, amax, PEAK, ERROR, MODERATE)
            error = _add_in_order(error, terms * importance[half])
        if number == 0:
            least = error
        else:
            best = tl.where(error < least, scales[number], best)
            least = tl.where(error < least, error, least)
    return best


@triton.jit
def _errors(
    magnitudes: tl.tensor,
    scale: tl.tensor,
    step: tl.tensor,
    amax: tl.tensor,
    PEAK: tl.constexpr,
    ERROR: tl.constexpr,
    MODERATE: tl.constexpr,
) -> tl.tensor:
    product = (_round_e2m1(magnitudes * _multiplier(scale, step)) * scale[:, None]) * amax
    if MODERATE:
        # PEAK is 3 or 21 times a power of two, so no quotient lies near a rounding boundary, and one
        # correction makes this the exactly rounded division. It needs distance from under- and overflow.
        estimate = product * (1 / PEAK)
        decoded = tl.fma(tl.fma(estimate, -PEAK, product), 1 / PEAK, estimate)
    else:
        decoded = tl.div_rn(product, PEAK)
    difference = decoded - magnitudes
    return difference * difference if ERROR == "mse" else tl.abs(difference)


@triton.jit
def _add_in_order(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Add each row's 8 terms to `total` from left to right."""
    t0, t1, t2, t3, t4, t5, t6, t7 = columns_of(terms)
    return total + t0 + t1 + t2 + t3 + t4 + t5 + t6 + t7


@triton.jit
def columns_of(half: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(half, (half.shape[0], 2, 2, 2)))
    t04, t26 = tl.split(even)
    t15, t37 = tl.split(odd)
    t0, t4 = tl.split(t04)
    t1, t5 = tl.split(t15)
    t2, t6 = tl.split(t26)
    t3, t7 = tl.split(t37)
    return t0, t1, t2, t3, t4, t5, t6, t7
