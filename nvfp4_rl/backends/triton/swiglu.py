"""`silu(gate) * up`, applied to the gate/up GEMM's output together with the scale that it still lacks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap

_LANES = 1024


def swiglu(gate_up: Scaled) -> Tensor:
    values, row_scale = gate_up
    return _launch(values, row_scale, None, values.new_empty(len(values), values.shape[1] // 2))


def swiglu_gradient(gate_up: Scaled, grad: Tensor) -> Tensor:
    values, row_scale = gate_up
    return _launch(values, row_scale, grad.contiguous(), torch.empty_like(values))


def _launch(gate_up: Tensor, row_scale: Tensor | None, grad: Tensor | None, out: Tensor) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    _swiglu_kernel[(triton.cdiv(rows * width, _LANES),)](
        gate_up_ptr=gate_up,
        row_scale_ptr=row_scale,
        grad_ptr=grad,
        out_ptr=out,
        rows=rows,
        WIDTH=width,
        LANES=_LANES,
        enable_fp_fusion=False,
        launch_pdl=can_overlap(),
    )
    return out


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit(do_not_specialize=["rows"])
def _swiglu_kernel(
    gate_up_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The forward, or the backward if there is a `grad_ptr`."""
    await_inputs(IS_BRIEF=True)
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    row = index // WIDTH
    inside = row < rows
    gate_index = row * (2 * WIDTH) + index % WIDTH
    gate = tl.load(gate_up_ptr + gate_index, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + gate_index + WIDTH, inside).to(tl.float32)
    if row_scale_ptr is not None:
        row_scale = tl.load(row_scale_ptr + row, inside)
        gate, up = gate * row_scale, up * row_scale
    if grad_ptr is None:
        tl.store(out_ptr + index, activate(gate, up), inside)
    else:
        sigmoid = tl.sigmoid(gate)
        grad = tl.load(grad_ptr + index, inside).to(tl.float32)
        tl.store(out_ptr + gate_index, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(out_ptr + gate_index + WIDTH, grad * gate * sigmoid, inside)
