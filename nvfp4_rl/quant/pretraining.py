"""The backward GEMMs of NVIDIA's NVFP4 pretraining recipe, at reference speed.

Both operands are quantized along the dimension that is summed over, with one FP32 scale for each tensor.
Gradients may be rounded stochastically, which makes them unbiased. The weight gradient's operands may first be
rotated by a Hadamard matrix, which spreads outliers and cancels in the product.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme, encode

# Any fixed signs do. Without them, a constant block would turn into a single outlier.
_SIGNS = (1, -1, -1, 1, 1, 1, -1, 1, -1, -1, -1, 1, -1, 1, 1, -1)


@dataclass(frozen=True)
class QuantizedBackward:
    weights: NVFP4Scheme
    hadamard: bool
    stochastic_rounding: bool

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        """`grad @ weight`. With 16x16 blocks, the transposed weight has the values that the forward used."""
        return self._gradient(grad) @ _rounded(weight.T, self.weights).T

    def weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        """`grad.T @ x`."""
        grad, x = (_along_tokens(operand, self.hadamard) for operand in (grad, x))
        return self._gradient(grad) @ _rounded(x, NVFP4Scheme()).T

    def _gradient(self, grad: Tensor) -> Tensor:
        return _rounded(grad, NVFP4Scheme(stochastic=self.stochastic_rounding))


def _rounded(x: Tensor, scheme: NVFP4Scheme) -> Tensor:
    return encode(x.contiguous(), x.abs().max().float()[None], scheme).dequantize()


def _along_tokens(x: Tensor, hadamard: bool) -> Tensor:
    padded = torch.nn.functional.pad(x.T.float(), (0, -len(x) % BLOCK))
    return (padded.unflatten(1, (-1, BLOCK)) @ _rotation(x.device)).flatten(1) if hadamard else padded


@cache
def _rotation(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return (torch.tensor(_SIGNS)[:, None] * matrix / BLOCK**0.5).to(device)
