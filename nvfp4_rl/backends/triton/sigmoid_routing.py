"""Choosing experts by their biased sigmoids, within the best groups."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import SIGMOID_EPSILON
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.families.spec import MoE

_EPSILON = tl.constexpr(SIGMOID_EPSILON)
_EXCLUDED = tl.constexpr(-float("inf"))


def route_by_sigmoid(logits: Tensor, bias: Tensor, moe: MoE, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _Route.apply(logits, bias, moe, given)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor, moe: MoE, given: Tensor | None) -> tuple[Tensor, Tensor]:
        assert moe.sigmoid
        chosen = logits.new_empty(len(logits), moe.top_k, dtype=torch.int64)
        probs = logits.new_empty(len(logits), moe.top_k)
        _route_kernel[(len(logits),)](
            logits_ptr=logits,
            bias_ptr=bias,
            given_ptr=None if given is None else given.contiguous(),
            chosen_ptr=chosen,
            probs_ptr=probs,
            scale=float(moe.sigmoid.scale),
            EXPERTS=moe.experts,
            LANES=triton.next_power_of_2(moe.experts),
            GROUPS=moe.sigmoid.groups,
            KEPT_GROUPS=moe.sigmoid.kept_groups,
            COUNT=moe.top_k,
            RANKS=triton.next_power_of_2(moe.top_k),
            NORMALIZE=moe.normalize_top_k,
            num_warps=1,
            launch_pdl=can_overlap(),
        )
        ctx.save_for_backward(logits, chosen, probs)
        ctx.moe = moe
        return chosen, probs

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, chosen, probs = ctx.saved_tensors
        by_log_score = grad * probs
        if ctx.moe.normalize_top_k:
            by_log_score = by_log_score - by_log_score.sum(1, keepdim=True) * probs / ctx.moe.sigmoid.scale
        by_logit = by_log_score * (-logits.gather(1, chosen)).sigmoid()
        return torch.zeros_like(logits).scatter_add_(1, chosen, by_logit), None, None, None


@triton.jit
def _first_best(values: tl.tensor, labels: tl.tensor, LABELS: tl.constexpr) -> tl.tensor:
    """Return the lowest label among the highest values. It is a real label even if they are NaN."""
    return tl.min(tl.where(values == tl.max(values), labels, LABELS - 1))


@triton.jit
def _within_best_groups(
    choice: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr
) -> tl.tensor:
    group = expert // (EXPERTS // GROUPS)
    its_groups_score = tl.full(choice.shape, _EXCLUDED, tl.float32)
    for each in tl.static_range(GROUPS):
        members = tl.where(group == each, choice, _EXCLUDED)
        others = tl.where(expert == _first_best(members, expert, EXPERTS), _EXCLUDED, members)
        its_groups_score = tl.where(group == each, tl.max(members) + tl.max(others), its_groups_score)
    eligible = tl.full(choice.shape, _EXCLUDED, tl.float32)
    for _ in tl.static_range(KEPT_GROUPS):
        is_best = group == _first_best(its_groups_score, group, GROUPS)
        eligible = tl.where(is_best, choice, eligible)
        its_groups_score = tl.where(is_best, _EXCLUDED, its_groups_score)
    return eligible


@triton.jit
def _route_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    given_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    COUNT: tl.constexpr,
    RANKS: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    await_inputs(IS_BRIEF=True)
    token = tl.program_id(0)
    expert = tl.arange(0, LANES)
    ranks = tl.arange(0, RANKS)
    scores = tl.sigmoid(tl.load(logits_ptr + token * EXPERTS + expert, expert < EXPERTS, 0.0))
    choice = scores + tl.load(bias_ptr + expert, expert < EXPERTS, _EXCLUDED)
    if KEPT_GROUPS < GROUPS:
        choice = _within_best_groups(choice, expert, EXPERTS, GROUPS, KEPT_GROUPS)
    chosen = tl.zeros((RANKS,), tl.int32)
    weights = tl.zeros((RANKS,), tl.float32)
    total = 0.0
    for rank in tl.static_range(COUNT):
        if given_ptr is None:
            best = _first_best(choice, expert, EXPERTS)
        else:
            best = tl.load(given_ptr + token * COUNT + rank).to(tl.int32)
        score = tl.sum(tl.where(expert == best, scores, 0.0))
        total += score
        chosen = tl.where(ranks == rank, best, chosen)
        weights = tl.where(ranks == rank, score, weights)
        choice = tl.where(expert == best, _EXCLUDED, choice)
    if NORMALIZE:
        weights /= total + _EPSILON
    tl.store(chosen_ptr + token * COUNT + ranks, chosen, ranks < COUNT)
    tl.store(probs_ptr + token * COUNT + ranks, weights * scale, ranks < COUNT)
