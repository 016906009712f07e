"""RMSNorm. Each row has a program of its own, so the batch does not change the order of its sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap

_BACKWARD_ROWS = 16  # per program, which sums their gradients for the weight
_NARROW = 256  # as a head is


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    return _RMSNorm.apply(x.contiguous(), weight, eps, offset)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.offset = offset
        width = len(weight)
        out = torch.empty_like(x)
        _forward_kernel[(x.numel() // width,)](
            x_ptr=x,
            weight_ptr=weight,
            out_ptr=out,
            eps=eps,
            OFFSET=offset,
            WIDTH=width,
            LANES=triton.next_power_of_2(width),
            num_warps=1 if width <= _NARROW else 4,
            launch_pdl=can_overlap(),
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        width = len(weight)
        rows = x.numel() // width
        programs = triton.cdiv(rows, _BACKWARD_ROWS)
        grad_x = torch.empty_like(x)
        grad_weights = x.new_empty(programs, width, dtype=torch.float32)
        _backward_kernel[(programs,)](
            x_ptr=x,
            weight_ptr=weight,
            grad_ptr=grad.contiguous(),
            grad_x_ptr=grad_x,
            grad_weights_ptr=grad_weights,
            rows=rows,
            eps=ctx.eps,
            OFFSET=ctx.offset,
            WIDTH=width,
            LANES=triton.next_power_of_2(width),
            ROWS=_BACKWARD_ROWS,
            num_warps=1 if width <= _NARROW else 8,
        )
        return grad_x, grad_weights.sum(0).to(weight.dtype), None, None


@triton.jit
def with_offset(weight: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    return weight + OFFSET if OFFSET != 0 else weight


@triton.jit
def _forward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    await_inputs(IS_BRIEF=True)
    column = tl.arange(0, LANES)
    inside = column < WIDTH
    index = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(x_ptr + index, inside, 0.0).to(tl.float32)
    weight = with_offset(tl.load(weight_ptr + column, inside).to(tl.float32), OFFSET)
    tl.store(out_ptr + index, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, LANES)
    inside = column < WIDTH
    weight = with_offset(tl.load(weight_ptr + column, inside, 0.0).to(tl.float32), OFFSET)
    grad_weight = tl.zeros((LANES,), tl.float32)
    for row in range(program * ROWS, tl.minimum((program + 1) * ROWS, rows)):
        index = row * WIDTH + column
        x = tl.load(x_ptr + index, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + index, inside, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        normed = x * inverse_rms
        grad_weight += grad * normed
        grad *= weight
        tl.store(grad_x_ptr + index, (grad - normed * (tl.sum(grad * normed) / WIDTH)) * inverse_rms, inside)
    tl.store(grad_weights_ptr + program * WIDTH + column, grad_weight, inside)
