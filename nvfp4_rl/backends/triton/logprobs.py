"""Log-probabilities of given tokens, with one program for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import ScoreGradients, Scores

_LANES = 4096


def score(logits: Tensor, tokens: Tensor, temperature: Tensor) -> Scores:
    logprobs, entropy, log_norm = logits.new_empty(3, len(logits))
    _score_kernel[(len(logits),)](
        logits_ptr=logits,
        tokens_ptr=tokens,
        temperature_ptr=temperature,
        logprobs_ptr=logprobs,
        entropy_ptr=entropy,
        log_norm_ptr=log_norm,
        VOCABULARY=logits.shape[1],
        LANES=_LANES,
        num_warps=16,
    )
    return Scores(logprobs, entropy, log_norm)


def logit_gradient(logits: Tensor, rows: ScoreGradients, dtype: torch.dtype) -> Tensor:
    grad = torch.empty_like(logits, dtype=dtype)
    grid = (len(logits), triton.cdiv(logits.shape[1], _LANES))
    _gradient_kernel[grid](
        logits_ptr=logits,
        grad_ptr=grad,
        tokens_ptr=rows.tokens,
        temperature_ptr=rows.temperature,
        entropy_ptr=rows.entropy,
        log_norm_ptr=rows.log_norm,
        grad_logprob_ptr=rows.grad_logprob,
        grad_entropy_ptr=rows.grad_entropy,
        VOCABULARY=logits.shape[1],
        LANES=_LANES,
        num_warps=8,
    )
    return grad


@triton.jit(do_not_specialize_on_alignment=["tokens_ptr", "temperature_ptr", "entropy_ptr", "log_norm_ptr"])
def _score_kernel(
    logits_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    log_norm_ptr: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    lane = tl.arange(0, LANES)
    logits_ptr += row.to(tl.int64) * VOCABULARY
    inverse = 1 / tl.load(temperature_ptr + row)
    lane_highest = tl.full((LANES,), -float("inf"), tl.float32)
    for start in range(0, VOCABULARY, LANES):
        logits = tl.load(logits_ptr + start + lane, start + lane < VOCABULARY, -float("inf"))
        lane_highest = tl.maximum(lane_highest, logits)
    highest = tl.max(lane_highest)
    mass = tl.zeros((LANES,), tl.float32)
    moment = tl.zeros((LANES,), tl.float32)
    for start in range(0, VOCABULARY, LANES):
        inside = start + lane < VOCABULARY
        shifted = (tl.load(logits_ptr + start + lane, inside, 0.0) - highest) * inverse
        weight = tl.where(inside, tl.exp(shifted), 0.0)
        mass = mass + weight
        moment = moment + weight * shifted
    total = tl.sum(mass)
    chosen = tl.load(logits_ptr + tl.load(tokens_ptr + row))
    tl.store(logprobs_ptr + row, (chosen - highest) * inverse - tl.log(total))
    tl.store(entropy_ptr + row, tl.log(total) - tl.sum(moment) / total)
    tl.store(log_norm_ptr + row, highest * inverse + tl.log(total))


@triton.jit
def _gradient_kernel(
    logits_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    log_norm_ptr: tl.tensor,
    grad_logprob_ptr: tl.tensor,
    grad_entropy_ptr: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    index = row.to(tl.int64) * VOCABULARY + column
    inside = column < VOCABULARY
    inverse = 1 / tl.load(temperature_ptr + row)
    grad_logprob = tl.load(grad_logprob_ptr + row)
    logprobs = tl.load(logits_ptr + index, inside) * inverse - tl.load(log_norm_ptr + row)
    through_entropy = tl.load(grad_entropy_ptr + row) * (logprobs + tl.load(entropy_ptr + row))
    grad = tl.where(column == tl.load(tokens_ptr + row), grad_logprob, 0.0)
    tl.store(grad_ptr + index, (grad - tl.exp(logprobs) * (grad_logprob + through_entropy)) * inverse, inside)
