"""The experts' GEMM with both operands packed as NVFP4, for Blackwell's block-scaled tensor cores.

One tile serves every batch, so a row's bits cannot depend on the others. It has 128 rows, since with fewer Triton
silently falls to 16-bit instructions. `tests/backends/test_compilation.py` reads the PTX.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.backends.triton.dequantize import widen
from nvfp4_rl.backends.triton.grouped import most_row_tiles, own_row_tile

_TILE = 128


def block_scaled_matmul(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    """All operands are bytes. A row of `x` is its codes and then its block scales. The weights are `[E, N, ...]`."""
    experts, outputs, _ = codes.shape
    inputs = 2 * codes.shape[2]
    out = x.new_empty(len(x), outputs, dtype=dtype)
    _matmul_kernel[(triton.cdiv(outputs, _TILE), most_row_tiles(len(x), experts, _TILE))](
        x_ptr=x,
        codes_ptr=codes,
        scales_ptr=scales,
        offsets_ptr=offsets,
        out_ptr=out,
        EXPERTS=experts,
        LANES=triton.next_power_of_2(experts),
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE=_TILE,
        TILE_K=64 if inputs % 128 else 128,
        num_warps=4,
        num_stages=4,
        launch_pdl=can_overlap(),
    )
    return out


@triton.jit
def _matmul_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    tl.static_assert(INPUTS % TILE_K == 0)
    await_inputs()
    expert, own_tile = own_row_tile(offsets_ptr, EXPERTS, LANES, TILE)
    if expert >= EXPERTS:
        return
    stop = tl.load(offsets_ptr + expert + 1)
    row = tl.load(offsets_ptr + expert) + own_tile * TILE + tl.arange(0, TILE)
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    x_rows = x_ptr + tl.minimum(row, stop - 1).to(tl.int64)[:, None] * (INPUTS // 2 + INPUTS // 16)
    weight_row = (expert.to(tl.int64) * OUTPUTS + tl.minimum(column, OUTPUTS - 1))[:, None]
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(INPUTS // TILE_K):
        byte = step * (TILE_K // 2) + tl.arange(0, TILE_K // 2)
        block = step * (TILE_K // 16) + tl.arange(0, TILE_K // 16)
        x_codes = tl.load(x_rows + byte)
        x_scales = tl.load(x_rows + INPUTS // 2 + block)
        codes = tl.load(codes_ptr + weight_row * (INPUTS // 2) + byte)
        scales = tl.load(scales_ptr + weight_row * (INPUTS // 16) + block)
        if cuda_capability_geq(10):
            total = tl.dot_scaled(x_codes, _e4m3(x_scales), "e2m1", codes.T, _e4m3(scales), "e2m1", total)
        else:  # for tests. Triton 3.6 crashes where it would emulate E4M3 scales itself
            total = tl.dot(_decoded(x_codes, x_scales), _decoded(codes, scales).T, total)
    tl.store(out_ptr + row.to(tl.int64)[:, None] * OUTPUTS + column, total, (row < stop)[:, None] & (column < OUTPUTS))


@triton.jit
def _e4m3(scales: tl.tensor) -> tl.tensor:
    """As bytes, Triton would take them for powers of two."""
    return scales.to(tl.float8e4nv, bitcast=True)


@triton.jit
def _decoded(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Code times block scale is exact in FP16."""
    pairs = codes.to(tl.int32)
    values = tl.reshape(widen(tl.join(pairs, pairs >> 4), 4, 1), (scales.shape[0], scales.shape[1], 16))
    products = values * widen(scales.to(tl.int32), 8, 3)[:, :, None]
    return tl.reshape(products, (codes.shape[0], 2 * codes.shape[1])).to(tl.float16)
