"""Choosing experts, and sorting rows by expert, without atomics and without waiting for the host."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import ExpertRows
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap

_TAKEN = tl.constexpr(-(2**31))  # the key of an expert that cannot be chosen
_SORT_SIZES = {128: (128, 1), 2048: (512, 4)}  # up to this many choices: lanes, warps


def route(logits: Tensor, count: int, normalize: bool, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _Route.apply(logits, count, normalize, given)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, count: int, normalize: bool, given: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        chosen = logits.new_empty(tokens, count, dtype=torch.int64)
        probs = logits.new_empty(tokens, count)
        _route_kernel[(tokens,)](
            logits_ptr=logits,
            given_ptr=None if given is None else given.contiguous(),
            chosen_ptr=chosen,
            probs_ptr=probs,
            EXPERTS=experts,
            LANES=triton.next_power_of_2(experts),
            COUNT=count,
            RANKS=triton.next_power_of_2(count),
            NORMALIZE=normalize,
            num_warps=1,
            launch_pdl=can_overlap(),
        )
        ctx.save_for_backward(logits, chosen, probs)
        ctx.normalize = normalize
        return chosen, probs

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, chosen, probs = ctx.saved_tensors
        direct = grad * probs
        through_sum = -direct.sum(1, keepdim=True)
        if ctx.normalize:
            return torch.zeros_like(logits).scatter_add_(1, chosen, direct + through_sum * probs), None, None, None
        return (through_sum * logits.softmax(1)).scatter_add_(1, chosen, direct), None, None, None


def group_by_expert(chosen: Tensor, experts: int) -> ExpertRows:
    choices = chosen.numel()
    per_token = chosen.shape[1]
    layout = ExpertRows(
        offsets=chosen.new_empty(experts + 1, dtype=torch.int32),
        source=chosen.new_empty(choices, dtype=torch.int32),
        expert=chosen.new_empty(choices, dtype=torch.int32),
        rows=chosen.new_empty(chosen.shape, dtype=torch.int32),
    )
    lanes, warps = next((size for most, size in _SORT_SIZES.items() if choices <= most), (4096, 16))
    _sort_kernel[(experts,)](
        chosen_ptr=chosen.contiguous(),
        offsets_ptr=layout.offsets,
        source_ptr=layout.source,
        expert_ptr=layout.expert,
        rows_ptr=layout.rows,
        choices=choices,
        PER_TOKEN=per_token,
        LANES=lanes,
        num_warps=warps,
        launch_pdl=can_overlap(),
    )
    return layout


@triton.jit
def _route_kernel(
    logits_ptr: tl.tensor,
    given_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    COUNT: tl.constexpr,
    RANKS: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    await_inputs(IS_BRIEF=True)
    token = tl.program_id(0)
    expert = tl.arange(0, LANES)
    ranks = tl.arange(0, RANKS)
    logits = tl.load(logits_ptr + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    # As integers in the same order, which a warp compares in one instruction. Adding 0 makes -0 equal to 0.
    bits = (logits + 0.0).to(tl.int32, bitcast=True)
    keys = tl.where(expert < EXPERTS, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _TAKEN)
    chosen = tl.zeros((RANKS,), tl.int32)
    for rank in tl.static_range(COUNT):
        if given_ptr is None:
            best = tl.min(tl.where(keys == tl.max(keys), expert, EXPERTS - 1))
        else:
            best = tl.load(given_ptr + token * COUNT + rank).to(tl.int32)
        chosen = tl.where(ranks == rank, best, chosen)
        keys = tl.where(expert == best, _TAKEN, keys)
    among = tl.where(keys == _TAKEN, logits, -float("inf")) if NORMALIZE else logits
    weights = tl.exp(among - tl.max(among))
    tl.store(chosen_ptr + token * COUNT + ranks, chosen, ranks < COUNT)
    tl.store(probs_ptr + token * COUNT + ranks, tl.gather(weights, chosen, 0) / tl.sum(weights), ranks < COUNT)


@triton.jit(do_not_specialize=["choices"])
def _sort_kernel(
    chosen_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    source_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    choices: tl.tensor,
    PER_TOKEN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each program counts the choices of lower experts, and then places those of its own."""
    await_inputs(IS_BRIEF=True)
    expert = tl.program_id(0)
    lane = tl.arange(0, LANES)
    lower = tl.zeros((LANES,), tl.int32)
    for start in range(0, choices, LANES):
        lower += (tl.load(chosen_ptr + start + lane, start + lane < choices, expert) < expert).to(tl.int32)
    placed = tl.sum(lower)
    if expert == 0:
        tl.store(offsets_ptr, 0)
    for start in range(0, choices, LANES):
        choice = start + lane
        mine = tl.load(chosen_ptr + choice, choice < choices, -1) == expert
        row = placed + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(rows_ptr + choice, row, mine)
        tl.store(source_ptr + row, choice // PER_TOKEN, mine)
        tl.store(expert_ptr + row, expert, mine)
        placed += tl.sum(mine.to(tl.int32))
    tl.store(offsets_ptr + expert + 1, placed)
