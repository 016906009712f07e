"""`silu(gate) * up`, applied to the gate/up GEMM's output together with the scale that it still lacks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.families.spec import Clamp

_LANES = 1024


def swiglu(gate_up: Scaled, clamp: Clamp | None = None) -> Tensor:
    values, row_scale = gate_up
    return _launch(values, row_scale, None, values.new_empty(len(values), values.shape[1] // 2), clamp)


def swiglu_gradient(gate_up: Scaled, grad: Tensor, clamp: Clamp | None = None) -> Tensor:
    values, row_scale = gate_up
    return _launch(values, row_scale, grad.contiguous(), torch.empty_like(values), clamp)


def clamp_constants(clamp: Clamp | None) -> dict[str, float | None]:
    return (
        {"LIMIT": float(clamp.limit), "SHARPNESS": float(clamp.sharpness)}
        if clamp
        else {"LIMIT": None, "SHARPNESS": None}
    )


def _launch(gate_up: Tensor, row_scale: Tensor | None, grad: Tensor | None, out: Tensor, clamp: Clamp | None) -> Tensor:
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
        **clamp_constants(clamp),
        enable_fp_fusion=False,
        launch_pdl=can_overlap(),
    )
    return out


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr) -> tl.tensor:
    gate, sharpened, up = _factors(gate, up, LIMIT, SHARPNESS)
    return gate * tl.sigmoid(sharpened) * up


@triton.jit
def _factors(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr) -> tl.tuple:
    sharpened = gate
    if LIMIT is not None:  # comparisons keep a NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        sharpened = gate * SHARPNESS
    return gate, sharpened, up


@triton.jit(do_not_specialize=["rows"])
def _swiglu_kernel(
    gate_up_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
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
        tl.store(out_ptr + index, activate(gate, up, LIMIT, SHARPNESS), inside)
    else:
        grad = tl.load(grad_ptr + index, inside).to(tl.float32)
        for_gate, for_up = grad, grad
        if LIMIT is not None:
            for_gate, for_up = tl.where(gate > LIMIT, 0.0, for_gate), tl.where(tl.abs(up) > LIMIT, 0.0, for_up)
        gate, sharpened, up = _factors(gate, up, LIMIT, SHARPNESS)
        sigmoid = tl.sigmoid(sharpened)
        tl.store(out_ptr + gate_index, for_gate * up * sigmoid * (1 + sharpened * (1 - sigmoid)), inside)
        tl.store(out_ptr + gate_index + WIDTH, for_up * gate * sigmoid, inside)
