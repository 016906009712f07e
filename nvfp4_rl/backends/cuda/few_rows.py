"""The GEMMs of decoding, on BF16 or NVFP4 weights, with one matrix or with one for each expert."""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from nvfp4_rl.backends.cuda import launching
from nvfp4_rl.backends.cuda.launching import Kernel, TensorMap
from nvfp4_rl.backends.triton.grouped import most_row_tiles

_TYPES = {torch.bfloat16: "bf16", torch.float32: "float"}


class FewRowsTile(NamedTuple):
    rows: int  # 8, 16, 32 or 64
    warps: int
    strips: int  # of 16 columns, for each warp
    depth: int  # of one buffer
    blocks: int  # that share a processor
    shared_kib: int  # for each of those, which its buffers fill
    by_warpgroup: bool = False
    x_by_tma: bool = False

    @property
    def columns(self) -> int:
        return 16 * self.strips * self.warps


def takes(x: Tensor, weights: Tensor, dtype: torch.dtype) -> bool:
    """Say whether `matmul` can multiply these."""
    is_aligned = x.shape[1] % 64 == x.data_ptr() % 16 == weights.data_ptr() % 16 == 0 and weights.is_contiguous()
    return is_aligned and len(x) > 0 and x.dtype == weights.dtype == torch.bfloat16 and dtype in _TYPES


def matmul(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor | None,
    tile: FewRowsTile,
    dtype: torch.dtype,
    onto: Tensor | None = None,
) -> Tensor:
    """Multiply by BF16 weights `[E, N, K]`. Without `offsets` there is one expert."""
    tile = _fitted(tile, x)
    values = TensorMap.of_panels(weights.flatten(0, 1), tile.depth // 64, tile.columns)
    out = x.new_empty(len(x), weights.shape[1], dtype=dtype)
    return _launch("PlainWeights", values, values, len(weights), x, offsets, tile, onto, out)


def packed_matmul(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, tile: FewRowsTile) -> Tensor:
    """Multiply by NVFP4 weights as Humming lays them out: int32 `[E, K / 16, 2 N]`, and `[E, K / 16, N or more]`."""
    tile = _fitted(tile, x)
    box = (tile.depth // 16, tile.columns // 64)
    of_codes = TensorMap.of(codes.flatten(0, 1).unflatten(1, (-1, 128)), (*box, 128))
    of_scales = TensorMap.of(scales.flatten(0, 1).unflatten(1, (-1, 64)), (*box, 64))
    out = x.new_empty(len(x), codes.shape[2] // 2)
    return _launch("PackedWeights", of_codes, of_scales, len(codes), x, offsets, tile, None, out)


def _fitted(tile: FewRowsTile, x: Tensor) -> FewRowsTile:
    return tile._replace(depth=gcd(tile.depth, x.shape[1]))


def _launch(
    kind: str,
    values: TensorMap,
    scales: TensorMap,
    experts: int,
    x: Tensor,
    offsets: Tensor | None,
    tile: FewRowsTile,
    onto: Tensor | None,
    out: Tensor,
) -> Tensor:
    rows, outputs = out.shape
    constants = {
        "WEIGHTS": kind,
        "OUT": _TYPES[out.dtype],
        "ADDS": onto is not None,
        "EXPERTS": experts,
        "OUTPUTS": outputs,
        "INPUTS": x.shape[1],
        "ROWS": tile.rows,
        "WARPS": tile.warps,
        "STRIPS": tile.strips,
        "DEPTH": tile.depth,
        "BY_WARPGROUP": tile.by_warpgroup,
        "X_BY_TMA": tile.x_by_tma,
        "EARLY": launching.TUNE["EARLY"],
        "BLOCKS": tile.blocks,
        "SHARED_BYTES": tile.shared_kib << 10,
    }
    row_tiles = cdiv(rows, tile.rows) if experts == 1 else most_row_tiles(rows, experts, tile.rows)
    blocks = min(row_tiles * cdiv(outputs, tile.columns), tile.blocks * launching.processors())
    kernel = Kernel("few_rows", tuple(constants.items()), 32 * (tile.warps + 2), tile.shared_kib << 10)
    onto = None if onto is None else onto.contiguous()
    x = x.contiguous()
    kernel.launch((blocks, 1), values, scales, TensorMap.of_panels(x, tile.depth // 64, tile.rows), x, offsets, rows, onto, out)
    return out
