"""The gradient of the experts' stacked weights, added straight to its FP32 buffer."""

import triton
import triton.language as tl
from torch import Tensor


def add_grouped_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor) -> None:
    experts, outputs, inputs = total.shape
    grid = (triton.cdiv(inputs, 128), triton.cdiv(outputs, 128), experts)
    _weight_gradient_kernel[grid](
        total_ptr=total,
        grad_ptr=grad,
        x_ptr=x,
        offsets_ptr=offsets,
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE_OUT=128,
        TILE_IN=128,
        TILE_ROWS=64,
        num_warps=4,
    )


@triton.jit
def _weight_gradient_kernel(
    total_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    first, stop = tl.load(offsets_ptr + expert), tl.load(offsets_ptr + expert + 1)
    if first == stop:
        return
    inputs = tl.program_id(0) * TILE_IN + tl.arange(0, TILE_IN)
    outputs = tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT)
    product = tl.zeros((TILE_OUT, TILE_IN), tl.float32)
    for start in range(first, stop, TILE_ROWS):
        row = (start + tl.arange(0, TILE_ROWS))[:, None]
        grad = tl.load(grad_ptr + row.to(tl.int64) * OUTPUTS + outputs, (row < stop) & (outputs < OUTPUTS), 0.0)
        x = tl.load(x_ptr + row.to(tl.int64) * INPUTS + inputs, (row < stop) & (inputs < INPUTS), 0.0)
        product = tl.dot(tl.trans(grad), x, product)
    total = total_ptr + (expert.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs
    # Each element has one writer. The atomic only saves waiting for the old value.
    tl.atomic_add(total, product, (outputs < OUTPUTS)[:, None] & (inputs < INPUTS), sem="relaxed")
