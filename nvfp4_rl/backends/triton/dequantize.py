"""From packed rows back to BF16: unscaled for a forward GEMM, dequantized for a backward one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import RowWeights, Scaled
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized
from nvfp4_rl.quant.nvfp4 import NVFP4Tensor

_WORDS = 512  # of 8 values each, per program


def gemm_operand(q: Quantized, source: Tensor | None, weights: RowWeights, dtype: torch.dtype) -> Scaled:
    row_scale = torch.empty_like(weights.expert, dtype=torch.float32)
    return Scaled(dequantize(q, source, dtype, weights=weights, row_scale=row_scale), row_scale)


def dequantize(
    q: Quantized,
    source: Tensor | None,
    dtype: torch.dtype,
    *,
    weights: RowWeights | None = None,
    row_scale: Tensor | None = None,
) -> Tensor:
    """Given a `row_scale`, leave each row's outer scale out, and write it there times that of its `weights`."""
    rows = len(q.codes if source is None else source)
    out = torch.empty(rows, formats.width(q), dtype=dtype, device=q.codes.device)
    if rows:
        nvfp4 = isinstance(q, NVFP4Tensor)
        _decode_kernel[(triton.cdiv(out.numel() // 8, _WORDS),)](
            codes_ptr=q.codes.view(torch.int32 if nvfp4 else torch.int64),
            scales_ptr=q.scales.view(torch.uint8) if isinstance(q, NVFP4Tensor) else None,
            amax_ptr=q.amax,
            source_ptr=source,
            weight_ptr=weights.outer_scale if weights else None,
            expert_ptr=weights.expert if weights else None,
            out_ptr=out,
            row_scale_ptr=row_scale,
            rows=rows,
            rows_per_amax=len(q.codes) // len(q.amax),
            ROW_WORDS=out.shape[1] // 8,
            PEAK=formats.peak(q),
            WORDS=_WORDS,
        )
    return out


@triton.jit(do_not_specialize=["rows", "rows_per_amax"])
def _decode_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    rows: tl.tensor,
    rows_per_amax: tl.tensor,
    ROW_WORDS: tl.constexpr,
    PEAK: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    row = word // ROW_WORDS
    column = word % ROW_WORDS
    inside = row < rows
    source = row if source_ptr is None else tl.load(source_ptr + row, mask=inside, other=0)
    source_word = source * ROW_WORDS + column
    codes = tl.load(codes_ptr + source_word, mask=inside, other=0)[:, None]
    amax = tl.load(amax_ptr + source // rows_per_amax, mask=inside, other=0.0)
    lane = tl.arange(0, 8)
    if scales_ptr is None:
        values = widen((codes >> (lane * 8)).to(tl.int32), 8, 3)
        factor = tl.full((WORDS,), 1.0, tl.float32)
    else:
        values = widen(codes >> (lane * 4), 4, 1)
        factor = widen(tl.load(scales_ptr + source_word // 2, mask=inside, other=0).to(tl.int32), 8, 3)

    if row_scale_ptr is None:
        factor = (factor * amax) * (1 / PEAK)
    else:
        first = inside & (column == 0)
        weight = tl.load(weight_ptr + tl.load(expert_ptr + row, mask=first, other=0), mask=first)
        tl.store(row_scale_ptr + row, (amax * (1 / PEAK)) * weight, mask=first)
    tl.store(out_ptr + word.to(tl.int64)[:, None] * 8 + lane, values * factor[:, None], inside[:, None])


@triton.jit
def widen(codes: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Read the low `BITS` bits as a float: move its fields to FP32's, then correct the exponent's bias."""
    exponent: tl.constexpr = BITS - 1 - MANTISSA
    fields = (codes << (32 - BITS)) >> (8 - exponent)  # the arithmetic shift keeps the sign on top
    fields &= -(2**31) | ((2 ** (BITS - 1) - 1) << (23 - MANTISSA))
    return fields.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (exponent - 1))
