"""Log-probabilities of given tokens. Sampler and trainer both get theirs from `score`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.kernels import gradients, linear

_CHUNK_LOGITS = 1 << 27  # 512 MiB of FP32
_LANES = 4096


def token_logprobs(
    hidden: Tensor, weight: Tensor, tokens: Tensor, temperature: Tensor, exact: bool
) -> tuple[Tensor, Tensor]:
    """Return `score` for the logits `hidden @ weight.T`, of which only a chunk exists at any time.

    Both results are differentiable. The backward computes each chunk's logits again.
    """
    return _TokenLogprobs.apply(hidden, weight, tokens, temperature, exact)


def score(logits: Tensor, tokens: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the token's log-probability, the entropy and the log-normalizer of `logits / temperature`."""
    if logits.is_cuda:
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
        return logprobs, entropy, log_norm
    scaled = logits.double() / temperature[:, None]
    every = scaled.log_softmax(1)
    logprobs = every.gather(1, tokens[:, None].long())[:, 0]
    return logprobs.float(), -(every.exp() * every).sum(1).float(), (scaled[:, 0] - every[:, 0]).float()


class _PerToken(NamedTuple):
    tokens: Tensor
    temperature: Tensor
    entropy: Tensor
    log_norm: Tensor
    grad_logprob: Tensor
    grad_entropy: Tensor


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, temperature: Tensor, exact: bool
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy, log_norm = (torch.empty_like(temperature) for _ in range(3))
        for rows in _chunks(hidden, weight):
            logits = linear.matmul(hidden[rows], weight, exact, torch.float32)
            logprobs[rows], entropy[rows], log_norm[rows] = score(logits, tokens[rows], temperature[rows])
        ctx.save_for_backward(hidden, tokens, temperature, entropy, log_norm)
        ctx.weight = weight
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprob: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, tokens, temperature, entropy, log_norm = ctx.saved_tensors
        weight = ctx.weight
        per_token = _PerToken(
            tokens, temperature, entropy, log_norm, grad_logprob.contiguous(), grad_entropy.contiguous()
        )
        grad_hidden = torch.empty_like(hidden)
        total = gradients.accumulator(weight) if ctx.needs_input_grad[1] else None
        for rows in _chunks(hidden, weight):
            logits = linear.matmul(hidden[rows], weight, False, torch.float32)
            grad = _logit_gradient(logits, hidden.dtype, _PerToken._make(values[rows] for values in per_token))
            grad_hidden[rows] = linear.input_gradient(grad, weight)
            if total is not None:
                linear.add_weight_gradient(total, grad, hidden[rows])
        return grad_hidden, None if total is None else gradients.for_autograd(weight, total), None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    budget = _CHUNK_LOGITS if hidden.is_cuda else _CHUNK_LOGITS // 16  # a CPU makes several FP64 copies
    step = max(budget // len(weight) // 128, 1) * 128
    return [slice(start, start + step) for start in range(0, len(hidden), step)]


def _logit_gradient(logits: Tensor, dtype: torch.dtype, per_token: _PerToken) -> Tensor:
    if logits.is_cuda:
        grad = torch.empty_like(logits, dtype=dtype)
        grid = (len(logits), triton.cdiv(logits.shape[1], _LANES))
        _gradient_kernel[grid](
            logits_ptr=logits,
            grad_ptr=grad,
            tokens_ptr=per_token.tokens,
            temperature_ptr=per_token.temperature,
            entropy_ptr=per_token.entropy,
            log_norm_ptr=per_token.log_norm,
            grad_logprob_ptr=per_token.grad_logprob,
            grad_entropy_ptr=per_token.grad_entropy,
            VOCABULARY=logits.shape[1],
            LANES=_LANES,
            num_warps=8,
        )
        return grad
    tokens, temperature, entropy, log_norm, grad_logprob, grad_entropy = (x[:, None] for x in per_token)
    logprobs = logits / temperature - log_norm
    grad = -logprobs.exp() * (grad_logprob + grad_entropy * (logprobs + entropy))
    return (grad.scatter_add_(1, tokens.long(), grad_logprob) / temperature).to(dtype)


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
