"""`x @ weight.T`, with a row's result independent of the batch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.kernels import gradients

# (rows, columns, depth, warps, stages), from the most to the least work per program -> the fewest programs it pays for
_TILES = {
    (128, 256, 64, 8, 3): 120,
    (64, 128, 128, 4, 4): 120,
    (64, 64, 128, 4, 5): 64,
    (64, 32, 256, 4, 4): 64,
    (16, 64, 256, 4, 4): 64,
    (16, 32, 256, 2, 6): 0,
}
_WIDENED_VALUES = 1 << 18  # a CPU widens weights in pieces that stay in its cache
_FEW_ROWS = 32  # up to here, the BLAS is twice as fast with the weights on the left


def linear(x: Tensor, weight: Tensor, exact: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Differentiable `matmul`."""
    return _Linear.apply(x, weight, exact, dtype)


def matmul(x: Tensor, weight: Tensor, exact: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Return `[M, K] @ [N, K].T`, rounded once to `dtype`. Unless `exact`, the batch may change the bits."""
    dtype = dtype or x.dtype
    if not x.is_cuda:
        return _widened_matmul(x, weight, torch.float64 if exact else torch.float32, dtype)
    if not exact:
        return x @ weight.T if dtype == x.dtype else torch.mm(x, weight.T, out_dtype=dtype)
    rows, depth = x.shape
    columns = len(weight)
    out = x.new_empty(rows, columns, dtype=dtype)
    tile_m, tile_n, tile_k, warps, stages = _tile(rows, columns)
    _matmul_kernel[(triton.cdiv(rows, tile_m) * triton.cdiv(columns, tile_n),)](
        x_ptr=x.contiguous(),
        weight_ptr=weight,
        out_ptr=out,
        rows=rows,
        COLUMNS=columns,
        DEPTH=depth,
        TILE_M=tile_m,
        TILE_N=tile_n,
        TILE_K=min(tile_k, triton.next_power_of_2(depth)),
        num_warps=warps,
        num_stages=stages,
    )
    return out


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return grad @ weight if grad.is_cuda else (grad.float() @ weight.float()).to(grad.dtype)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """Add `grad.T @ x` to the FP32 `total`."""
    if grad.is_cuda:
        torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(grad.T.float(), x.float())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, exact: bool, dtype: torch.dtype | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight  # a saved tensor may come back without its `main_grad`
        return matmul(x, weight, exact, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad = grad.to(x.dtype)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            total = gradients.accumulator(ctx.weight)
            add_weight_gradient(total, grad, x)
            grad_weight = gradients.for_autograd(ctx.weight, total)
        return input_gradient(grad, ctx.weight) if ctx.needs_input_grad[0] else None, grad_weight, None, None


def _widened_matmul(x: Tensor, weight: Tensor, wide: torch.dtype, dtype: torch.dtype) -> Tensor:
    x = x.to(wide)
    pieces = weight.split(max(_WIDENED_VALUES // weight.shape[1], 1))
    if len(x) <= _FEW_ROWS:
        return torch.cat([piece.to(wide) @ x.T for piece in pieces]).to(dtype).T.contiguous()
    products = [(x @ piece.to(wide).T).to(dtype) for piece in pieces]
    return products[0] if len(products) == 1 else torch.cat(products, 1)


def _tile(rows: int, columns: int) -> tuple[int, ...]:
    """Return the largest tile that the output fills and that keeps the card busy."""
    return next(
        tile
        for tile, fewest in _TILES.items()
        if tile[0] < 2 * max(rows, 16)
        and tile[1] < 2 * max(columns, 32)
        and triton.cdiv(rows, tile[0]) * triton.cdiv(columns, tile[1]) >= fewest
    )


@triton.jit(do_not_specialize=["rows"])
def _matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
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
    k = tl.arange(0, TILE_K)
    x = x_ptr + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * DEPTH + k
    weight = weight_ptr + tl.minimum(column, COLUMNS - 1).to(tl.int64) * DEPTH + k[:, None]

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, DEPTH, TILE_K):
        if DEPTH % TILE_K == 0:
            total = tl.dot(tl.load(x + start), tl.load(weight + start), total)
        else:
            inside = k < DEPTH - start
            x_tile = tl.load(x + start, inside[None, :], other=0.0)
            total = tl.dot(x_tile, tl.load(weight + start, inside[:, None], other=0.0), total)
    inside_out = (row < rows)[:, None] & (column < COLUMNS)
    tl.store(out_ptr + row.to(tl.int64)[:, None] * COLUMNS + column, total, inside_out)
