"""The portable back end, but packed NVFP4 activations meet packed weights in the FP4 tensor cores."""

import torch
from torch import Tensor

from nvfp4_rl.backends.gpu.portable import Portable
from nvfp4_rl.backends.interface import PackedWeights
from nvfp4_rl.backends.operands import RowWeights, Scaled
from nvfp4_rl.backends.triton.block_scaled import block_scaled_matmul
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme, NVFP4Tensor


class Blackwell(Portable):
    packs_operands = True

    def gemm_operand(self, q: Quantized, source: Tensor | None, weights: RowWeights, dtype: torch.dtype) -> Scaled:
        if not isinstance(q, NVFP4Tensor):
            return super().gemm_operand(q, source, weights, dtype)
        codes, scales, _ = formats.to_parts(q)
        rows = torch.cat([codes, scales], 1)
        return Scaled(rows if source is None else rows[source], weights.row_scale(q, source))

    def packed_weights(
        self, shape: tuple[int, int, int], scheme: Scheme, bf16_inputs: bool = False, is_dense: bool = False
    ) -> PackedWeights:
        if isinstance(scheme, NVFP4Scheme) and not bf16_inputs:
            return _BlockScaledWeights(shape, scheme, self.device)
        return super().packed_weights(shape, scheme)


class _BlockScaledWeights(PackedWeights):
    def forward(self, x: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        return block_scaled_matmul(x, self.operands["codes"], self.operands["scales"], offsets, torch.bfloat16)

    def _as_operands(self, q: Quantized) -> dict[str, Tensor]:
        codes, scales, _ = formats.to_parts(q)
        return {"codes": codes.view(*self.shape[:2], -1), "scales": scales.view(*self.shape[:2], -1)}
