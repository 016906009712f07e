"""Each token's sum over its experts' outputs: in FP32, best expert first, with no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap


def combine(outputs: Scaled, rows: Tensor, probs: Tensor | None = None, onto: Tensor | None = None) -> Tensor:
    values, row_scale = outputs
    tokens, count = rows.shape
    width = values.shape[1]
    out = values.new_empty(tokens, width)
    grid = (tokens, triton.cdiv(width, 512))
    _sum_kernel[grid](
        values_ptr=values,
        row_scale_ptr=row_scale,
        rows_ptr=rows,
        probs_ptr=probs,
        onto_ptr=None if onto is None else onto.contiguous(),
        out_ptr=out,
        COUNT=count,
        WIDTH=width,
        LANES=512,
        num_warps=2,
        launch_pdl=can_overlap(),
    )
    return out


def sum_pieces(pieces: Tensor) -> Tensor:
    """Sum over the first axis: in FP32, and in order."""
    out = torch.empty_like(pieces[0])
    _pieces_kernel[(triton.cdiv(out.numel(), 1024),)](
        pieces_ptr=pieces, out_ptr=out, size=out.numel(), COUNT=len(pieces), LANES=1024, launch_pdl=can_overlap()
    )
    return out


def combine_gradients(values: Tensor, rows: Tensor, probs: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grad_values = torch.empty_like(values)
    grad_probs = torch.empty_like(probs)
    width = values.shape[1]
    _backward_kernel[(len(rows),)](
        grad_ptr=grad.contiguous(),
        values_ptr=values,
        rows_ptr=rows,
        probs_ptr=probs,
        grad_values_ptr=grad_values,
        grad_probs_ptr=grad_probs,
        COUNT=rows.shape[1],
        WIDTH=width,
        LANES=triton.next_power_of_2(width),
    )
    return grad_values, grad_probs


@triton.jit
def _sum_kernel(
    values_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    out_ptr: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    await_inputs(IS_BRIEF=True)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    for rank in tl.static_range(COUNT):
        row = tl.load(rows_ptr + token * COUNT + rank).to(tl.int64)
        weight = 1.0 if probs_ptr is None else tl.load(probs_ptr + token * COUNT + rank)
        if row_scale_ptr is not None:
            weight *= tl.load(row_scale_ptr + row)
        total = tl.fma(tl.load(values_ptr + row * WIDTH + column, column < WIDTH).to(tl.float32), weight, total)
    if onto_ptr is not None:
        onto = tl.load(onto_ptr + token * WIDTH + column, column < WIDTH)
        total = total.to(onto.dtype).to(tl.float32) + onto
    tl.store(out_ptr + token * WIDTH + column, total, column < WIDTH)


@triton.jit
def _pieces_kernel(
    pieces_ptr: tl.tensor, out_ptr: tl.tensor, size: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr
) -> None:
    await_inputs(IS_BRIEF=True)
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    piece = pieces_ptr + index
    total = tl.zeros((LANES,), tl.float32)
    for _ in tl.static_range(COUNT):
        total += tl.load(piece, index < size).to(tl.float32)
        piece += size
    tl.store(out_ptr + index, total, index < size)


@triton.jit
def _backward_kernel(
    grad_ptr: tl.tensor,
    values_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    grad_values_ptr: tl.tensor,
    grad_probs_ptr: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, LANES)
    grad = tl.load(grad_ptr + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    for rank in tl.static_range(COUNT):
        choice = token * COUNT + rank
        index = tl.load(rows_ptr + choice).to(tl.int64) * WIDTH + column
        tl.store(grad_probs_ptr + choice, tl.sum(grad * tl.load(values_ptr + index, column < WIDTH, 0.0)))
        tl.store(grad_values_ptr + index, grad * tl.load(probs_ptr + choice), column < WIDTH)
