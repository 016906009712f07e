"""Hopper: tiles tuned on H100 and H200, and the libraries' kernels where those are faster and give the same bits."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.functional import grouped_mm
from triton import cdiv, next_power_of_2

from nvfp4_rl.backends.cuda import attention, delta_rule, few_rows
from nvfp4_rl.backends.differentiable import as_attention
from nvfp4_rl.backends.gpu import few_rows_tiles
from nvfp4_rl.backends.gpu.attention_backward import cudnn_gradients, flash_gradients
from nvfp4_rl.backends.gpu.chips import are_measured
from nvfp4_rl.backends.gpu.common import GPUBackend, has_few_rows
from nvfp4_rl.backends.gpu.hopper_weights import NVFP4Weights, PiecewiseWeights
from nvfp4_rl.backends.interface import PackedWeights
from nvfp4_rl.backends.operands import Attended, Sequences, Softmax
from nvfp4_rl.backends.triton import grouped
from nvfp4_rl.backends.triton.latent_attention import LatentTiles, MixingTile
from nvfp4_rl.backends.triton.linear import MatmulTile
from nvfp4_rl.quant.formats import Scheme
from nvfp4_rl.quant.fp8 import FP8Tensor
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme

_RAGGED_TILE = MatmulTile(rows=16, columns=64, depth=128, warps=4, buffers=4)  # for inputs that are no multiple of 64

# From the most to the least work per program, each with the fewest programs that it pays for.
_MATMUL_TILES = {
    MatmulTile(rows=128, columns=256, depth=64, warps=8, buffers=3): 120,
    MatmulTile(rows=64, columns=128, depth=128, warps=4, buffers=4): 120,
    MatmulTile(rows=64, columns=64, depth=128, warps=4, buffers=5): 64,
    MatmulTile(rows=64, columns=32, depth=256, warps=4, buffers=4): 64,
    MatmulTile(rows=16, columns=128, depth=128, warps=4, buffers=4): 512,
    MatmulTile(rows=16, columns=64, depth=256, warps=4, buffers=4): 64,
    MatmulTile(rows=16, columns=32, depth=256, warps=2, buffers=6): 0,
}
_MIXING_TILES = [
    MixingTile(rows=128, columns=256, warps=8, buffers=3),
    MixingTile(rows=64, columns=256, warps=4, buffers=3),
    MixingTile(rows=64, columns=128, warps=4, buffers=4),
    MixingTile(rows=16, columns=128, warps=4, buffers=5),
    MixingTile(rows=16, columns=32, warps=2, buffers=9),
]
_BUSY_PROGRAMS = 120
_PACKED_ROW_TILES = ((4, 8), (12, 16), (24, 32), (128, 80))  # (up to this many rows per expert on average, tile)
_CUDNN_MEAN_LENGTH = 2048  # a shorter sequence leaves the card idle


class Hopper(GPUBackend):
    needs_start_check = not are_measured(torch.__version__, triton.__version__)
    delta_rule_walk = staticmethod(delta_rule.walk)

    def matmul(self, x: Tensor, weight: Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
        if few_rows.takes(x, weight, dtype) and (tile := few_rows_tiles.of_bf16_matrix(len(x), len(weight))):
            return few_rows.matmul(x, weight[None], None, tile, dtype, onto)
        return super().matmul(x, weight, dtype, onto)

    def fp8_matmul(self, x: Tensor, weight: FP8Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
        if few_rows.takes_fp8(x, weight, dtype) and (tile := few_rows_tiles.of_fp8_matrix(len(x), len(weight.codes))):
            return few_rows.fp8_matmul(x, weight, tile, dtype, onto)
        # Not by the kernel for few rows, which in a graph would read the weights before they are widened.
        return super().matmul(x, self.dequantize(weight, None, torch.bfloat16), dtype, onto)

    def grouped_matmul(self, x: Tensor, weights: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        """Our kernels for few rows and PyTorch's for many. PyTorch does not promise the same bits: the tests check."""
        rows = usual_rows or len(x)
        experts, outputs, _ = weights.shape
        if few_rows.takes(x, weights, x.dtype) and (tile := few_rows_tiles.of_bf16_experts(rows, experts, outputs)):
            return few_rows.matmul(x, weights, offsets, tile)
        if rows > 16 * experts:
            return grouped_mm(x, weights.mT, offs=offsets[1:])
        return grouped.grouped_matmul(x, weights, offsets, _RAGGED_TILE)

    def grouped_input_gradient(self, grad: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        if not len(grad):
            return grad.new_empty(0, weights.shape[2])
        return grouped_mm(grad, weights, offs=offsets[1:])

    def packed_weights(
        self, shape: tuple[int, int, int], scheme: Scheme, bf16_inputs: bool = False, is_dense: bool = False
    ) -> PackedWeights:
        if not isinstance(scheme, NVFP4Scheme):
            return super().packed_weights(shape, scheme)
        kind = PiecewiseWeights if is_dense and PiecewiseWeights.pays_for(*shape[1:]) else NVFP4Weights
        return kind(shape, scheme, self.device, self.packed_schedule)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> Tensor:
        if q.shape[2] not in attention.HEAD_SIZES or softmax.window:
            return super().attention(q, k, v, sequences, softmax)
        if sequences.pages is None:
            return as_attention(self, attention.attend(q, k, v, sequences, softmax), q, k, v, sequences, softmax)
        if has_few_rows(q, k, sequences):
            return attention.attend_by_chunks(q, k, v, sequences, softmax)
        return attention.attend(q, k, v, sequences, softmax).values

    def attention_gradients(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, sequences: Sequences, softmax: Softmax
    ) -> Sequence[Tensor]:
        is_long = len(q) >= _CUDNN_MEAN_LENGTH * len(sequences.queries)
        is_plain = len(q) == len(k) and q.shape[2] == v.shape[2] <= 128 and not softmax.window
        gradients = cudnn_gradients if is_long and is_plain else flash_gradients
        return gradients(grad, q, k, v, result, sequences, softmax)

    @staticmethod
    def matmul_tile(rows: int, columns: int) -> MatmulTile:
        """Return the largest tile that the output fills and that keeps the card busy."""
        return next(
            tile
            for tile, fewest in _MATMUL_TILES.items()
            if tile.rows <= (16 if rows <= 16 else max(2 * rows - 1, 64))
            and tile.columns < 2 * max(columns, 32)
            and cdiv(rows, tile.rows) * cdiv(columns, tile.columns) >= fewest
        )

    @staticmethod
    def by_head_tile(rows: int) -> MatmulTile:
        if rows <= 32:
            return MatmulTile(rows=16, columns=64, depth=128, warps=4, buffers=4)
        return MatmulTile(rows=64, columns=128, depth=64, warps=4, buffers=4)

    @staticmethod
    def latent_tiles(queries: int, heads: int, rank: int) -> LatentTiles:
        """One program walks all keys of its heads and columns, so few queries need small tiles to fill the card."""
        rows = min(max(next_power_of_2(heads), 16), 128)
        scoring = MatmulTile(rows, columns=128, depth=64, warps=8 if rows == 128 else 4, buffers=3)
        fitting = (tile for tile in _MIXING_TILES if tile.rows <= rows and rank % tile.columns == 0)
        busy = (tile for tile in fitting if queries * cdiv(heads, tile.rows) * (rank // tile.columns) >= _BUSY_PROGRAMS)
        return LatentTiles(scoring, next(busy, _MIXING_TILES[-1]))

    @staticmethod
    def packed_schedule(rows_per_expert: int, shape: tuple[int, int, int], scheme: Scheme) -> dict[str, Any]:
        _, outputs, _ = shape
        largest = 176 if isinstance(scheme, NVFP4Scheme) else 128  # what fits in shared memory
        rows = next((tile for most, tile in _PACKED_ROW_TILES if rows_per_expert <= most), largest)
        columns = 128 if rows <= 16 or outputs % 256 else 256
        tiles = {"block_shape": (rows, columns, 64), "warp_shape": (rows, 32, 64), "num_stages": 4}
        if rows <= 16:  # many small programs hide the memory's latency best
            return tiles | {"mma_type": "mma", "num_ctas_per_sm": 4}
        if rows == 32:
            return tiles | {"num_ctas_per_sm": 2}
        overlapped = {"smem_reuse_mode": "none", "producer_stage_unroll": 1, "wgmma_split_issue_wait": True}
        return tiles | overlapped | {"use_warp_spec": True, "use_tma": True, "raster_group_m": 4}
