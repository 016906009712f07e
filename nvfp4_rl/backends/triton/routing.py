"""Choosing experts, and sorting rows by expert, without atomics and without waiting for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import ExpertRows


def top_experts(logits: Tensor, count: int) -> Tensor:
    tokens, experts = logits.shape
    chosen = logits.new_empty(tokens, count, dtype=torch.int64)
    _top_kernel[(tokens,)](
        logits_ptr=logits,
        chosen_ptr=chosen,
        EXPERTS=experts,
        LANES=triton.next_power_of_2(experts),
        COUNT=count,
        num_warps=1,
    )
    return chosen


def group_by_expert(chosen: Tensor, experts: int) -> ExpertRows:
    choices = chosen.numel()
    per_token = chosen.shape[1]
    layout = ExpertRows(
        offsets=chosen.new_empty(experts + 1, dtype=torch.int32),
        source=chosen.new_empty(choices, dtype=torch.int32),
        expert=chosen.new_empty(choices, dtype=torch.int32),
        rows=chosen.new_empty(chosen.shape, dtype=torch.int32),
    )
    lanes, warps = (512, 4) if choices <= 2048 else (4096, 16)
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
    )
    return layout


@triton.jit
def _top_kernel(
    logits_ptr: tl.tensor, chosen_ptr: tl.tensor, EXPERTS: tl.constexpr, LANES: tl.constexpr, COUNT: tl.constexpr
) -> None:
    token = tl.program_id(0)
    expert = tl.arange(0, LANES)
    logits = tl.load(logits_ptr + token * EXPERTS + expert, mask=expert < EXPERTS, other=-float("inf"))
    for rank in tl.static_range(COUNT):
        # With NaN logits nothing equals the maximum. The choice must be a real expert all the same.
        best = tl.min(tl.where(logits == tl.max(logits), expert, EXPERTS - 1))
        tl.store(chosen_ptr + token * COUNT + rank, tl.minimum(best, EXPERTS - 1))
        logits = tl.where(expert == best, -float("inf"), logits)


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
