"""Hopper's NVFP4 weights. Few rows go to our own kernel and many to Humming's: the same bytes, and the same bits."""

from dataclasses import replace

import torch
from torch import Tensor

from nvfp4_rl.backends.cuda.few_rows import FewRowsTile, packed_matmul
from nvfp4_rl.backends.gpu import few_rows_tiles
from nvfp4_rl.backends.gpu.packed import HummingWeights
from nvfp4_rl.backends.triton.combine import sum_pieces
from nvfp4_rl.quant.formats import Quantized
from nvfp4_rl.quant.nvfp4 import NVFP4Tensor

_PIECES = 4


class NVFP4Weights(HummingWeights):
    def forward(self, x: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        if len(x) and (tile := few_rows_tiles.of_nvfp4_experts(usual_rows or len(x), *self.shape)):
            return self._multiply_few(x, offsets, tile)
        return super().forward(x, offsets, usual_rows)

    def _multiply_few(self, x: Tensor, offsets: Tensor | None, tile: FewRowsTile) -> Tensor:
        return packed_matmul(x, self.operands["weight"], self.operands["weight_scale"], offsets, tile)


class PiecewiseWeights(NVFP4Weights):
    """One long matrix that all rows meet, cut along its inner dimension so that a few rows keep the whole card busy.

    In any batch, the pieces are multiplied as if they were experts, and their rounded products are added in order.
    """

    @staticmethod
    def pays_for(outputs: int, inputs: int) -> bool:
        """With more outputs, reading the weights takes longer than one walk along them."""
        return outputs <= 8192 and inputs >= 4096 and inputs % (64 * _PIECES) == 0

    @property
    def gemm_shape(self) -> tuple[int, int, int]:
        _, outputs, inputs = self.shape
        return _PIECES, outputs, inputs // _PIECES

    def forward(self, x: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        if len(x) and (tile := few_rows_tiles.of_nvfp4_matrix(len(x), _PIECES * self.shape[1])):
            products = self._multiply_few(x, None, tile)
        else:
            starts = torch.arange(_PIECES + 1, dtype=torch.int32, device=x.device) * len(x)
            products = HummingWeights.forward(self, _piece_by_piece(x), starts)
        return sum_pieces(products.unflatten(0, (_PIECES, len(x))))

    def _as_operands(self, q: Quantized) -> dict[str, Tensor]:
        assert isinstance(q, NVFP4Tensor)
        scales = _piece_by_piece(q.scales.view(torch.uint8)).view(q.scales.dtype)
        return super()._as_operands(replace(q, codes=_piece_by_piece(q.codes), scales=scales))


def _piece_by_piece(matrix: Tensor) -> Tensor:
    return torch.cat(matrix.chunk(_PIECES, dim=1))
