"""The gated delta rule's backward, by flash-linear-attention. That works on chunks, and rounds in its own way."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nvfp4_rl.backends.operands import DeltaRule, Sequences


def chunked_delta_rule(x: Tensor, rule: DeltaRule, sequences: Sequences) -> Tensor:
    """The library's forward, for whole sequences. Differentiable."""
    from fla.modules.causal_conv1d import causal_conv1d  # slow
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    spec = rule.spec
    *parts, strength, step = x[None].split([*spec.channels, spec.heads, spec.heads], 2)
    where = _bounds(sequences.query_starts, tuple(sequences.queries))
    q, k, v = (
        causal_conv1d(part, taps, activation="silu", **where)[0].unflatten(2, (-1, spec.key_size))
        for part, taps in zip(parts, rule.convolution.split(spec.channels), strict=True)
    )
    log_decay = -rule.a_log.exp() * softplus(step.float() + rule.dt_bias)
    out, _ = chunk_gated_delta_rule(q, k, v, log_decay, strength.sigmoid(), use_qk_l2norm_in_kernel=True, **where)
    return out[0]


@torch.enable_grad()
def chunked_gradients(grad: Tensor, x: Tensor, rule: DeltaRule, sequences: Sequences) -> Sequence[Tensor]:
    x, taps, dt_bias = (each.detach().requires_grad_() for each in (x, rule.convolution, rule.dt_bias))
    out = chunked_delta_rule(x, rule._replace(convolution=taps, dt_bias=dt_bias), sequences)
    return torch.autograd.grad(out, (x, taps, dt_bias), grad)


@lru_cache(1)
def _bounds(starts: Tensor, queries: tuple[int, ...]) -> dict[str, Tensor]:
    """The same tensors for all of a micro-batch's layers. For each new one, the library waits for the GPU."""
    return {"cu_seqlens": starts.long(), "cu_seqlens_cpu": torch.tensor([0, *accumulate(queries)])}
