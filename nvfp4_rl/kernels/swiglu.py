"""`silu(gate) * up`, applied to the gate/up GEMM's output together with the scale that it still lacks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LANES = 1024


def swiglu(gate_up: Tensor, row_scale: Tensor | None) -> Tensor:
    """Map `[R, 2I]`, gate first, to `[R, I]`.

    The input stands for `gate_up * row_scale[:, None]`, and its gradient is that product's.
    """
    return _SwiGLU.apply(gate_up, row_scale)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, row_scale: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate_up, row_scale)
        if gate_up.is_cuda:
            return _launch(gate_up, row_scale, None, gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2))
        gate, up = _halves(gate_up, row_scale)
        return (torch.nn.functional.silu(gate.double()) * up).to(gate_up.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        gate_up, row_scale = ctx.saved_tensors
        if grad.is_cuda:
            return _launch(gate_up, row_scale, grad.contiguous(), torch.empty_like(gate_up)), None
        gate, up = _halves(gate_up, row_scale)
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
        return torch.cat([grad_gate, grad * torch.nn.functional.silu(gate)], 1).to(grad.dtype), None


def _halves(gate_up: Tensor, row_scale: Tensor | None) -> tuple[Tensor, ...]:
    return (gate_up.float() if row_scale is None else gate_up * row_scale[:, None]).chunk(2, dim=1)


def _launch(gate_up: Tensor, row_scale: Tensor | None, grad: Tensor | None, out: Tensor) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    _swiglu_kernel[(triton.cdiv(rows * width, _LANES),)](
        gate_up_ptr=gate_up, row_scale_ptr=row_scale, grad_ptr=grad, out_ptr=out, rows=rows, WIDTH=width, LANES=_LANES
    )
    return out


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
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    row = index // WIDTH
    inside = row < rows
    gate_index = row * (2 * WIDTH) + index % WIDTH
    gate = tl.load(gate_up_ptr + gate_index, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + gate_index + WIDTH, inside).to(tl.float32)
    if row_scale_ptr is not None:
        row_scale = tl.load(row_scale_ptr + row, inside)
        gate, up = gate * row_scale, up * row_scale
    sigmoid = tl.sigmoid(gate)
    if grad_ptr is None:
        tl.store(out_ptr + index, gate * sigmoid * up, inside)
    else:
        grad = tl.load(grad_ptr + index, inside).to(tl.float32)
        tl.store(out_ptr + gate_index, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(out_ptr + gate_index + WIDTH, grad * gate * sigmoid, inside)
