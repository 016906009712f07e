"""The experts' BF16 GEMMs: the product of each one's rows with its matrix, and the weights' FP32 gradient."""

import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.backends.triton.linear import MatmulTile, row_products


def most_row_tiles(rows: int, experts: int, tile_rows: int) -> int:
    return min(rows, experts + rows // tile_rows)


def grouped_matmul(x: Tensor, weights: Tensor, offsets: Tensor, tile: MatmulTile) -> Tensor:
    """The weights may have any strides."""
    rows = len(x)
    experts, outputs, inputs = weights.shape
    out = x.new_empty(rows, outputs)
    _matmul_kernel[(triton.cdiv(outputs, tile.columns), most_row_tiles(rows, experts, tile.rows))](
        x_ptr=x.contiguous(),
        weights_ptr=weights,
        offsets_ptr=offsets,
        out_ptr=out,
        EXPERTS=experts,
        LANES=triton.next_power_of_2(experts),
        OUTPUTS=outputs,
        INPUTS=inputs,
        EXPERT_STEP=weights.stride(0),
        OUTPUT_STEP=weights.stride(1),
        INPUT_STEP=weights.stride(2),
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        TILE_K=min(tile.depth, max(triton.next_power_of_2(inputs), 16)),
        num_warps=tile.warps,
        num_stages=tile.buffers,
        launch_pdl=can_overlap(),
    )
    return out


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
        TILE_ROWS=32,
        num_warps=4,
        num_stages=4,
    )


@triton.jit
def own_row_tile(
    offsets_ptr: tl.tensor, EXPERTS: tl.constexpr, LANES: tl.constexpr, TILE_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The grid's second axis numbers row tiles through all experts. Return whose this program's is, and which of those.

    A spare program gets an expert of `EXPERTS` or more.
    """
    lane = tl.arange(0, LANES)
    starts = tl.load(offsets_ptr + lane, lane < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(offsets_ptr + lane + 1, lane < EXPERTS, 0) - starts, TILE_M)
    earlier = tl.cumsum(tiles) <= tl.program_id(1)
    return tl.sum(earlier.to(tl.int32)), tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))


@triton.jit
def _matmul_kernel(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERT_STEP: tl.constexpr,
    OUTPUT_STEP: tl.constexpr,
    INPUT_STEP: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    await_inputs()
    expert, own_tile = own_row_tile(offsets_ptr, EXPERTS, LANES, TILE_M)
    if expert >= EXPERTS:
        return
    stop = tl.load(offsets_ptr + expert + 1)
    row = tl.load(offsets_ptr + expert) + own_tile * TILE_M + tl.arange(0, TILE_M)
    column = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    x_rows = x_ptr + tl.minimum(row, stop - 1).to(tl.int64) * INPUTS
    weight_rows = weights_ptr + expert.to(tl.int64) * EXPERT_STEP + column % OUTPUTS * OUTPUT_STEP
    total = row_products(x_rows, weight_rows, INPUTS, TILE_K, 1, INPUT_STEP)
    tl.store(out_ptr + row.to(tl.int64)[:, None] * OUTPUTS + column, total, (row < stop)[:, None] & (column < OUTPUTS))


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
