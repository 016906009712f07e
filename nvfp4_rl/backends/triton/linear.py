"""`x @ weight.T`, with a row's result independent of the batch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    buffers: int  # tiles that are read at a time, which Triton calls `num_stages`


def matmul(x: Tensor, weight: Tensor, dtype: torch.dtype, onto: Tensor | None, tile: MatmulTile) -> Tensor:
    rows, depth = x.shape
    columns = len(weight)
    out = x.new_empty(rows, columns, dtype=dtype)
    _matmul_kernel[(triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns),)](
        x_ptr=x.contiguous(),
        weight_ptr=weight,
        onto_ptr=None if onto is None else onto.contiguous(),
        out_ptr=out,
        rows=rows,
        COLUMNS=columns,
        DEPTH=depth,
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        TILE_K=min(tile.depth, triton.next_power_of_2(depth)),
        num_warps=tile.warps,
        num_stages=tile.buffers,
        launch_pdl=can_overlap(),
    )
    return out


def matmul_by_head(x: Tensor, weights: Tensor, tile: MatmulTile) -> Tensor:
    rows, heads, depth = x.shape
    columns = weights.shape[1]
    out = x.new_empty(rows, heads, columns)
    _by_head_kernel[(triton.cdiv(rows, tile.rows), triton.cdiv(columns, tile.columns), heads)](
        x_ptr=x,
        weights_ptr=weights,
        out_ptr=out,
        rows=rows,
        x_strides=x.stride(),
        weight_strides=weights.stride(),
        COLUMNS=columns,
        DEPTH=depth,
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        TILE_K=min(tile.depth, max(triton.next_power_of_2(depth), 16)),
        num_warps=tile.warps,
        num_stages=tile.buffers,
        launch_pdl=can_overlap(),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    # Programs go down a band of 8 row tiles before they move right, so that they share operands in L2.
    band_programs = 8 * tl.cdiv(COLUMNS, TILE_N)
    band = tl.program_id(0) // band_programs
    place = tl.program_id(0) % band_programs
    height = tl.minimum(tl.cdiv(rows, TILE_M) - 8 * band, 8)
    row = (8 * band + place % height) * TILE_M + tl.arange(0, TILE_M)
    column = (place // height) * TILE_N + tl.arange(0, TILE_N)
    weight_rows = weight_ptr + tl.minimum(column, COLUMNS - 1).to(tl.int64) * DEPTH
    await_inputs()
    x_rows = x_ptr + tl.minimum(row, rows - 1).to(tl.int64) * DEPTH
    total = row_products(x_rows, weight_rows, DEPTH, TILE_K).to(out_ptr.dtype.element_ty)
    index = row.to(tl.int64)[:, None] * COLUMNS + column
    inside = (row < rows)[:, None] & (column < COLUMNS)
    if onto_ptr is not None:
        total = total.to(tl.float32) + tl.load(onto_ptr + index, inside)
    tl.store(out_ptr + index, total, inside)


@triton.jit(do_not_specialize=["rows"])
def _by_head_kernel(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    await_inputs()
    row = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)
    column = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    head = tl.program_id(2)
    x_rows = x_ptr + tl.minimum(row, rows - 1) * x_strides[0] + head * x_strides[1]
    weight_rows = weights_ptr + head * weight_strides[0] + column % COLUMNS * weight_strides[1]
    total = row_products(x_rows, weight_rows, DEPTH, TILE_K, x_strides[2], weight_strides[2])
    index = (row[:, None] * tl.num_programs(2) + head) * COLUMNS + column
    tl.store(out_ptr + index, total, (row < rows)[:, None] & (column < COLUMNS))


@triton.jit
def row_products(
    x_rows: tl.tensor,
    weight_rows: tl.tensor,
    DEPTH: tl.constexpr,
    TILE_K: tl.constexpr,
    x_step: tl.tensor = 1,
    weight_step: tl.tensor = 1,
) -> tl.tensor:
    """Multiply the rows that the pointers begin, each with each, walking the inner dimension in order."""
    k = tl.arange(0, TILE_K)
    x = x_rows[:, None] + k * x_step
    weight = weight_rows + k[:, None] * weight_step
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for start in range(0, DEPTH, TILE_K):
        if DEPTH % TILE_K == 0:
            total = tl.dot(tl.load(x + start * x_step), tl.load(weight + start * weight_step), total)
        else:
            inside = k < DEPTH - start
            x_tile = tl.load(x + start * x_step, inside[None, :], other=0.0)
            total = tl.dot(x_tile, tl.load(weight + start * weight_step, inside[:, None], other=0.0), total)
    return total
