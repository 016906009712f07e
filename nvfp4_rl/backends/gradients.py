"""Weight gradients that go straight into Megatron's FP32 buffers, with no BF16 rounding on the way.

`grad_added_to_main_grad`, `zero_out_wgrad` and `allreduce` are private flags of Megatron's, and are used only here.
`tests/test_private_apis.py` and `tests/train/test_layouts.py` notice when they change.
"""

import torch
from torch import Tensor


def accumulator(weight: Tensor) -> Tensor:
    """Return the FP32 tensor to add `weight`'s gradient to."""
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None or main_grad.dtype != torch.float32:  # a host program may keep them in BF16
        return torch.zeros_like(weight, dtype=torch.float32)
    return main_grad


def for_autograd(weight: Tensor, accumulated: Tensor) -> Tensor:
    """Return what a backward function hands to autograd once `accumulated` holds the gradient."""
    if accumulated is not getattr(weight, "main_grad", None):
        return accumulated.to(weight.dtype)
    # Megatron's hook still expects a tensor. It reads it only for a weight that has a second use.
    weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)


def mark_expert_parallel(weight: Tensor, is_split: bool) -> None:
    """Megatron sums the gradient of a split weight only over the ranks with the same experts."""
    weight.allreduce = not is_split  # type: ignore[attr-defined]
