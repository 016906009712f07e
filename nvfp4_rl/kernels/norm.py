"""RMSNorm, rounded once."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, exact: bool) -> Tensor:
    if x.is_cuda:  # PyTorch's fused kernel gives each row its own thread block, whatever the batch
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
    return widened_rms_norm(x, weight, eps, exact).to(x.dtype)


def widened_rms_norm(x: Tensor, weight: Tensor, eps: float, exact: bool) -> Tensor:
    """The CPU's RMSNorm, before rounding."""
    wide = x.double() if exact else x.float()
    return wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
