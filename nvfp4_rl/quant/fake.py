"""NVFP4 for a model of plain tensors, such as one under FSDP."""

from typing import Any, Literal

import torch
from torch import Tensor

from nvfp4_rl.quant.nvfp4 import quantize


def fake_quantize(
    x: Tensor,
    scale: Literal["token", "tensor"] = "token",
    block: Literal["1x16", "16x16"] = "1x16",
    four_over_six: Literal["mse", "mae"] | None = None,
    bound: int = 448,
    fast_error: bool = False,
    scale_search: bool = False,
) -> Tensor:
    """Return the values that `quantize` makes of `x`, in its shape and type. The gradient passes straight through.

    A product of two such tensors therefore has the method's backward, on the dequantized operands.
    """
    quantized = quantize(x, scale, block, four_over_six, bound, fast_error, scale_search)
    return _StraightThrough.apply(x, quantized.dequantize(x.dtype).view(x.shape))


class _StraightThrough(torch.autograd.Function):
    """`x + (values - x).detach()` would round, and give other values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor) -> Tensor:
        return values.clone()  # an input that is returned cannot be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
