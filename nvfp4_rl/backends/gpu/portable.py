"""For any GPU from Ampere on: tiles that fit 99 KB of shared memory, and no kernel that only one chip has.

Every Triton tile has at least 64 rows. With fewer, Hopper and Blackwell use another tensor-core instruction, and only
of Hopper is it known that both give the same bits. Humming has one instruction here too.
"""

from typing import Any

from torch import Tensor
from triton import cdiv

from nvfp4_rl.backends.gpu.common import GPUBackend
from nvfp4_rl.backends.triton import grouped
from nvfp4_rl.backends.triton.latent_attention import LatentTiles, MixingTile
from nvfp4_rl.backends.triton.linear import MatmulTile
from nvfp4_rl.quant.formats import Scheme

_LARGE = MatmulTile(rows=128, columns=128, depth=64, warps=4, buffers=3)
_SMALL = MatmulTile(rows=64, columns=32, depth=128, warps=4, buffers=4)
_BUSY_PROGRAMS = 100
_PACKED_ROW_TILES = ((4, 8), (12, 16), (24, 32))  # (up to this many rows per expert on average, tile)


class Portable(GPUBackend):
    needs_start_check = True

    def grouped_matmul(self, x: Tensor, weights: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        """On most of these chips PyTorch's own is a loop on the host."""
        tile = _LARGE if (usual_rows or len(x)) > _SMALL.rows * len(weights) else _SMALL
        return grouped.grouped_matmul(x, weights, offsets, tile)

    def grouped_input_gradient(self, grad: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        return self.grouped_matmul(grad, weights.mT, offsets)

    @staticmethod
    def matmul_tile(rows: int, columns: int) -> MatmulTile:
        programs = cdiv(rows, _LARGE.rows) * cdiv(columns, _LARGE.columns)
        return _LARGE if rows > _SMALL.rows and programs >= _BUSY_PROGRAMS else _SMALL

    @staticmethod
    def by_head_tile(rows: int) -> MatmulTile:
        return _LARGE if rows > _SMALL.rows else _SMALL

    @staticmethod
    def latent_tiles(queries: int, heads: int, rank: int) -> LatentTiles:
        scoring = MatmulTile(rows=64, columns=128, depth=64, warps=4, buffers=3)
        return LatentTiles(scoring, MixingTile(rows=64, columns=32 if rank % 128 else 128, warps=4, buffers=3))

    @staticmethod
    def packed_schedule(rows_per_expert: int, shape: tuple[int, int, int], scheme: Scheme) -> dict[str, Any]:
        rows = next((tile for most, tile in _PACKED_ROW_TILES if rows_per_expert <= most), 64)
        columns = 256 if rows == 64 and shape[1] % 256 == 0 else 128
        return {
            "mma_type": "mma",
            "block_shape": (rows, columns, 64),
            "warp_shape": (rows, columns // 4, 64),
            "num_stages": 3 if rows == 64 else 4,
            "num_ctas_per_sm": 1 if rows == 64 else 2,
        }
