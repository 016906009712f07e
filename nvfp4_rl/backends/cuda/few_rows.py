"""The GEMMs of decoding, on BF16, FP8 or NVFP4 weights, with one matrix or with one for each expert.

Without `offsets`, the experts are the pieces of one matrix along its inner dimension, and their products come one
after the other.
"""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from nvfp4_rl.backends.cuda import launching
from nvfp4_rl.backends.cuda.launching import Kernel, TensorMap
from nvfp4_rl.backends.triton.grouped import most_row_tiles
from nvfp4_rl.quant.fp8 import FP8Tensor

_TYPES = {torch.bfloat16: "bf16", torch.float32: "float"}
_SHARED_KIB = 208  # of a processor's 227, so that brief kernels fit beside its blocks


class FewRowsTile(NamedTuple):
    rows: int  # 8, 16, 32 or 64
    warps: int
    strips: int  # of 16 columns, for each warp
    depth: int  # of one buffer
    blocks: int  # that share a processor's memory

    @property
    def columns(self) -> int:
        return 16 * self.strips * self.warps


class _Weights(NamedTuple):
    kind: str  # its type in `few_rows_weights.cuh`
    shape: tuple[int, ...]
    values: TensorMap
    scales: TensorMap


def takes(x: Tensor, weights: Tensor, dtype: torch.dtype) -> bool:
    """Say whether `matmul` can multiply these."""
    is_aligned = x.shape[1] % 64 == weights.data_ptr() % 16 == 0 and weights.is_contiguous()
    return _takes_rows(x, dtype) and is_aligned and weights.dtype == torch.bfloat16


def matmul(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor | None,
    tile: FewRowsTile,
    dtype: torch.dtype = torch.bfloat16,
    onto: Tensor | None = None,
) -> Tensor:
    """Multiply by BF16 weights `[E, N, K]`."""
    tile = tile._replace(depth=gcd(tile.depth, weights.shape[2]))
    values = TensorMap.of_panels(weights.flatten(0, 1), tile.depth // 64, tile.columns)
    return _launch(x, _Weights("PlainWeights", weights.shape, values, values), offsets, tile, dtype, onto)


def takes_fp8(x: Tensor, weight: FP8Tensor, dtype: torch.dtype) -> bool:
    """Say whether `fp8_matmul` can multiply these."""
    return _takes_rows(x, dtype) and x.shape[1] % 64 == len(weight.amax) % 4 == 0


def fp8_matmul(x: Tensor, weight: FP8Tensor, tile: FewRowsTile, dtype: torch.dtype, onto: Tensor | None) -> Tensor:
    """Multiply by one FP8 matrix, with a power of two as each row's scale."""
    tile = tile._replace(depth=gcd(tile.depth, x.shape[1]))
    codes = TensorMap.of(weight.codes[None], (1, tile.columns, 128), is_swizzled=True)
    amax = TensorMap.of(weight.amax[None, None], (1, 1, 32 * cdiv(tile.columns, 32)))
    return _launch(x, _Weights("FP8Weights", (1, *weight.codes.shape), codes, amax), None, tile, dtype, onto)


def packed_matmul(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None, tile: FewRowsTile) -> Tensor:
    """Multiply by NVFP4 weights as Humming lays them out: int32 `[E, K / 16, 2 N]`, and `[E, K / 16, N or more]`."""
    shape = (len(codes), codes.shape[2] // 2, codes.shape[1] * 16)
    tile = tile._replace(depth=gcd(tile.depth, shape[2]))
    maps = [
        TensorMap.of(part.flatten(0, 1).unflatten(1, (-1, band)), (tile.depth // 16, tile.columns // 64, band))
        for part, band in ((codes, 128), (scales, 64))
    ]
    return _launch(x, _Weights("PackedWeights", shape, *maps), offsets, tile, x.dtype, None)


def _takes_rows(x: Tensor, dtype: torch.dtype) -> bool:
    return len(x) > 0 and x.data_ptr() % 16 == 0 and x.dtype == torch.bfloat16 and dtype in _TYPES


def _launch(
    x: Tensor, weights: _Weights, offsets: Tensor | None, tile: FewRowsTile, dtype: torch.dtype, onto: Tensor | None
) -> Tensor:
    experts, outputs, inputs = weights.shape
    x, onto = x.contiguous(), None if onto is None else onto.contiguous()
    rows = len(x)
    out = x.new_empty(experts * rows if offsets is None else rows, outputs, dtype=dtype)
    shared_bytes = _SHARED_KIB // tile.blocks << 10
    constants: dict[str, int | str] = {
        "WEIGHTS": weights.kind,
        "OUT": _TYPES[dtype],
        "ADDS": onto is not None,
        "EXPERTS": experts,
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "ROWS": tile.rows,
        "WARPS": tile.warps,
        "STRIPS": tile.strips,
        "DEPTH": tile.depth,
        "BLOCKS": tile.blocks,
        "SHARED_BYTES": shared_bytes,
    }
    is_one_matrix = offsets is None or experts == 1
    row_tiles = experts * cdiv(rows, tile.rows) if is_one_matrix else most_row_tiles(rows, experts, tile.rows)
    blocks = min(row_tiles * cdiv(outputs, tile.columns), tile.blocks * launching.processors())
    of_x = TensorMap.of_panels(x, tile.depth // 64, tile.rows)
    kernel = Kernel("few_rows", tuple(constants.items()), 32 * (tile.warps + 2), shared_bytes)
    kernel.launch((blocks, 1), weights.values, weights.scales, of_x, offsets, rows, onto, out)
    return out
