"""Autograd for the operations whose forward and backward a back end provides apart."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4_rl.backends import gradients
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.kept_scores import add_gradient_among, score_among
from nvfp4_rl.backends.operands import Attended, DeltaRule, RaggedSets, Scaled, ScoreGradients, Sequences, Softmax
from nvfp4_rl.families.spec import Clamp

_CHUNK_ROWS = 128  # chunks of logits are multiples of this, to fill a GEMM's tiles


def linear(
    backend: Backend, x: Tensor, weight: Tensor, dtype: torch.dtype | None = None, onto: Tensor | None = None
) -> Tensor:
    return _Linear.apply(backend, x, weight, dtype or x.dtype, onto)


def swiglu(backend: Backend, gate_up: Scaled, clamp: Clamp | None = None) -> Tensor:
    return _SwiGLU.apply(backend, gate_up.values, gate_up.row_scale, clamp)


def add_bias(backend: Backend, rows: Scaled, bias: Tensor, expert: Tensor) -> Tensor:
    return _AddBias.apply(backend, rows.values, rows.row_scale, bias, expert)


def delta_rule(backend: Backend, x: Tensor, rule: DeltaRule, sequences: Sequences) -> Tensor:
    return _DeltaRule.apply(backend, x, rule.convolution, rule.dt_bias, rule, sequences)


def combine(backend: Backend, outputs: Scaled, rows: Tensor, probs: Tensor, onto: Tensor | None = None) -> Tensor:
    return _Combine.apply(backend, outputs.values, outputs.row_scale, rows, probs.contiguous(), onto)


def as_attention(
    backend: Backend, result: Attended, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax
) -> Tensor:
    """Return values that were computed in another way, with the gradient of the attention that they equal."""
    return _AsAttention.apply(
        backend, result, sequences, softmax, q, k, v, *([] if softmax.sinks is None else [softmax.sinks])
    )


def token_logprobs(
    backend: Backend,
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    temperature: Tensor,
    kept: RaggedSets | None = None,
) -> tuple[Tensor, ...]:
    """Return the log-probabilities and entropies for the logits `hidden @ weight.T`, and then those within any `kept`.

    Only a chunk of the logits exists at any time. The backward computes each chunk again.
    """
    return _TokenLogprobs.apply(backend, hidden, weight, tokens, temperature, kept)


class Prediction(NamedTuple):
    """A distribution for each row, whose logits are `hidden @ head.T / temperature`."""

    hidden: Tensor
    head: Tensor
    temperature: float


def token_kl(backend: Backend, p: Prediction, q: Prediction) -> Tensor:
    """Return KL(p || q) for each row, over the tokens that both heads have. Only `p` gets a gradient."""
    return _TokenKL.apply(backend, p.hidden, p.head, p.temperature, q)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, x: Tensor, weight: Tensor, dtype: torch.dtype, onto: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.backend = backend
        ctx.weight = weight  # a saved tensor may come back without its `main_grad`
        return backend.matmul(x, weight, dtype, onto)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        _, for_x, for_weight, _, for_onto = ctx.needs_input_grad
        grad_onto = grad if for_onto else None
        grad = grad.to(x.dtype)
        grad_weight = None
        if for_weight:
            total = gradients.accumulator(ctx.weight)
            ctx.backend.add_weight_gradient(total, grad, x)
            grad_weight = gradients.for_autograd(ctx.weight, total)
        grad_x = ctx.backend.input_gradient(grad, ctx.weight) if for_x else None
        return None, grad_x, grad_weight, None, grad_onto


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, values: Tensor, row_scale: Tensor | None, clamp: Clamp | None) -> Tensor:
        ctx.save_for_backward(values, row_scale)
        ctx.backend = backend
        ctx.clamp = clamp
        return backend.swiglu(Scaled(values, row_scale), clamp)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.backend.swiglu_gradient(Scaled(*ctx.saved_tensors), grad, ctx.clamp), None, None


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, values: Tensor, row_scale: Tensor | None, bias: Tensor, expert: Tensor
    ) -> Tensor:
        ctx.save_for_backward(expert)
        ctx.backend = backend
        ctx.bias = bias
        return backend.add_bias(Scaled(values, row_scale), bias, expert)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (expert,) = ctx.saved_tensors
        *_, for_bias, _ = ctx.needs_input_grad
        if not for_bias:
            return None, grad, None, None, None
        total = gradients.accumulator(ctx.bias)
        if len(grad):  # as a GEMM, since adding rows by their index takes atomics
            is_its_own = expert[:, None] == torch.arange(len(total), device=expert.device)
            ctx.backend.add_weight_gradient(total, is_its_own.to(grad.dtype), grad)
        return None, grad, None, gradients.for_autograd(ctx.bias, total), None


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, x: Tensor, _taps: Tensor, _dt_bias: Tensor, rule: DeltaRule, sequences: Sequences
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.backend = backend
        ctx.others = rule, sequences
        return backend.delta_rule(x, rule, sequences, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.backend.delta_rule_gradients(grad, *ctx.saved_tensors, *ctx.others), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        values: Tensor,
        row_scale: Tensor | None,
        rows: Tensor,
        probs: Tensor,
        onto: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(values, row_scale, rows, probs)
        ctx.backend = backend
        return backend.combine(Scaled(values, row_scale), rows, probs, onto)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, row_scale, rows, probs = ctx.saved_tensors
        grad_values, grad_probs = ctx.backend.combine_gradients(values, rows, probs, grad)
        if row_scale is not None:
            grad_probs = grad_probs * row_scale[rows]
        *_, for_onto = ctx.needs_input_grad
        return None, grad_values, None, None, grad_probs, grad if for_onto else None


class _AsAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, result: Attended, sequences: Sequences, softmax: Softmax, *inputs: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*inputs[:3], *result)
        ctx.backend = backend
        ctx.others = sequences, softmax
        return result.values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *result = ctx.saved_tensors
        return None, None, None, None, *ctx.backend.attention_gradients(grad, q, k, v, Attended(*result), *ctx.others)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        temperature: Tensor,
        kept: RaggedSets | None,
    ) -> tuple[Tensor, ...]:
        logprobs, entropy, log_norm = (torch.empty_like(temperature) for _ in range(3))
        among = [torch.empty_like(temperature) for _ in range(3 if kept else 0)]  # the same three
        for rows in _chunks(backend, hidden, weight):
            logits = backend.matmul(hidden[rows], weight, torch.float32)
            logprobs[rows], entropy[rows], log_norm[rows] = backend.score(logits, tokens[rows], temperature[rows])
            if kept:
                scores = score_among(backend, logits, kept.padded(rows), tokens[rows], temperature[rows])
                among[0][rows], among[1][rows], among[2][rows] = scores
        ctx.save_for_backward(hidden, tokens, temperature, entropy, log_norm, *among[1:])
        ctx.backend = backend
        ctx.weight = weight
        ctx.kept = kept
        return logprobs, entropy, *among[:2]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, tokens, temperature, *saved = ctx.saved_tensors
        _, _, for_weight, *_ = ctx.needs_input_grad
        backend = ctx.backend.fastest
        weight = ctx.weight
        grads = [each.contiguous() for each in upstream]
        whole, among = ((tokens, temperature, *saved[pair], *grads[pair]) for pair in (slice(2), slice(2, 4)))
        grad_hidden = torch.empty_like(hidden)
        total = gradients.accumulator(weight) if for_weight else None
        for rows in _chunks(backend, hidden, weight):
            logits = backend.matmul(hidden[rows], weight, torch.float32)
            grad = backend.logit_gradient(logits, ScoreGradients._make(c[rows] for c in whole), hidden.dtype)
            if ctx.kept:
                columns = ScoreGradients._make(c[rows] for c in among)
                add_gradient_among(backend, grad, logits, ctx.kept.padded(rows), columns)
            grad_hidden[rows] = backend.input_gradient(grad, weight)
            if total is not None:
                backend.add_weight_gradient(total, grad, hidden[rows])
        grad_weight = None if total is None else gradients.for_autograd(weight, total)
        return None, grad_hidden, grad_weight, None, None, None


class _TokenKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, hidden: Tensor, head: Tensor, temperature: float, q: Prediction) -> Tensor:
        kl = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows, probs, log_ratio in _compared(backend, Prediction(hidden, head, temperature), q):
            kl[rows] = log_ratio.mul_(probs).sum(1)
        ctx.save_for_backward(hidden, kl)
        ctx.backend = backend.fastest
        ctx.others = head, temperature, q
        return kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, kl = ctx.saved_tensors
        head, temperature, q = ctx.others
        _, _, for_head, *_ = ctx.needs_input_grad
        backend = ctx.backend
        grad_hidden = torch.empty_like(hidden)
        total = gradients.accumulator(head) if for_head else None
        for rows, probs, log_ratio in _compared(backend, Prediction(hidden, head, temperature), q):
            shared = log_ratio.sub_(kl[rows, None]).mul_(probs).mul_(upstream[rows, None] / temperature)
            grad = torch.nn.functional.pad(shared.to(hidden.dtype), (0, len(head) - shared.shape[1]))
            grad_hidden[rows] = backend.input_gradient(grad, head)
            if total is not None:
                backend.add_weight_gradient(total, grad, hidden[rows])
        return None, grad_hidden, None if total is None else gradients.for_autograd(head, total), None, None


def _compared(backend: Backend, p: Prediction, q: Prediction) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield chunks of rows, each with p and log(p / q)."""
    tokens = min(len(p.head), len(q.head))
    for rows in _chunks(backend, p.hidden, p.head, copies=4):
        logits = (backend.matmul(each.hidden[rows], each.head, torch.float32).div_(each.temperature) for each in (p, q))
        log_p, log_q = (each[:, :tokens].log_softmax(1) for each in logits)
        yield rows, log_p.exp(), log_p.sub_(log_q)


def _chunks(backend: Backend, hidden: Tensor, weight: Tensor, copies: int = 1) -> list[slice]:
    step = max(backend.logits_at_a_time // copies // len(weight) // _CHUNK_ROWS, 1) * _CHUNK_ROWS
    return [slice(start, start + step) for start in range(0, len(hidden), step)]
