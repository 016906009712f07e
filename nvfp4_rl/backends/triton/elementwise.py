"""Gates and the experts' biases, each in one pass over its matrix."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap

_LANES = 1024


def gate(x: Tensor, gates: Tensor, by_silu: bool) -> Tensor:
    return _Gate.apply(x.contiguous(), gates, by_silu)


def add_bias(rows: Scaled, bias: Tensor, expert: Tensor) -> Tensor:
    values, row_scale = rows
    out = torch.empty_like(values)
    _bias_kernel[_grid(values)](
        values_ptr=values,
        row_scale_ptr=row_scale,
        bias_ptr=bias,
        expert_ptr=expert,
        out_ptr=out,
        WIDTH=values.shape[1],
        LANES=_LANES,
        enable_fp_fusion=False,
        launch_pdl=can_overlap(),
    )
    return out


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gates: Tensor, by_silu: bool) -> Tensor:
        ctx.save_for_backward(x, gates)
        ctx.by_silu = by_silu
        return _launch_gate(x, gates, by_silu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gates = ctx.saved_tensors
        grad_gates = torch.empty_like(x)
        return _launch_gate(x, gates, ctx.by_silu, grad.contiguous(), grad_gates), grad_gates, None


def _launch_gate(
    x: Tensor, gates: Tensor, by_silu: bool, grad: Tensor | None = None, grad_gates: Tensor | None = None
) -> Tensor:
    out = torch.empty_like(x)
    _gate_kernel[_grid(x)](
        x_ptr=x,
        gates_ptr=gates,
        grad_ptr=grad,
        out_ptr=out,
        grad_gates_ptr=grad_gates,
        BY_SILU=by_silu,
        STRIDE=gates.stride(0),
        WIDTH=x.shape[1],
        LANES=_LANES,
        enable_fp_fusion=False,
        launch_pdl=can_overlap(),
    )
    return out


def _grid(matrix: Tensor) -> tuple[int, int]:
    return len(matrix), triton.cdiv(matrix.shape[1], _LANES)


@triton.jit
def _gate_kernel(
    x_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_gates_ptr: tl.tensor,
    BY_SILU: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The forward, or the backward if there is a `grad_ptr`."""
    await_inputs(IS_BRIEF=True)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = column < WIDTH
    index = row * WIDTH + column
    x = tl.load(x_ptr + index, inside).to(tl.float32)
    gates = tl.load(gates_ptr + row * STRIDE + column, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gates)
    factor = gates * sigmoid if BY_SILU else sigmoid
    if grad_ptr is None:
        tl.store(out_ptr + index, x * factor, inside)
    else:
        grad = tl.load(grad_ptr + index, inside).to(tl.float32)
        slope = factor * (1 - sigmoid) + (sigmoid if BY_SILU else 0.0)
        tl.store(out_ptr + index, grad * factor, inside)
        tl.store(grad_gates_ptr + index, grad * x * slope, inside)


@triton.jit(do_not_specialize_on_alignment=["expert_ptr"])
def _bias_kernel(
    values_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    await_inputs(IS_BRIEF=True)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = column < WIDTH
    values = tl.load(values_ptr + row * WIDTH + column, inside).to(tl.float32)
    if row_scale_ptr is not None:
        values *= tl.load(row_scale_ptr + row)
    bias = tl.load(bias_ptr + tl.load(expert_ptr + row) * WIDTH + column, inside)
    tl.store(out_ptr + row * WIDTH + column, values + bias, inside)
