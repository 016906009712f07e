"""Per-token losses. A step's loss is their sum under `token_weights`, so no split of the batch changes it.

Tokens of all responses lie end to end, and `sequence` gives the number of each token's response.
"""

from typing import Literal

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


def token_weights(
    lengths: Tensor, prompts: Tensor, responses: Tensor, average: Literal["token", "prompt", "sequence"]
) -> Tensor:
    """Return the weight of one token of each sequence, given whose prompt and response it is. They sum to 1."""
    unit = {"token": torch.zeros_like(prompts), "prompt": prompts, "sequence": responses}
    units, unit_of = unit[average].unique(return_inverse=True)
    return 1 / (len(units) * _spread_sums(lengths.float(), unit_of))


def policy_loss(
    log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped loss, and which tokens the clipping leaves without a gradient."""
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    plain = -advantages * ratio
    loss = torch.maximum(plain, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high))
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss, loss != plain


def cispo_loss(logprobs: Tensor, log_ratio: Tensor, advantages: Tensor, clip_high: float) -> tuple[Tensor, Tensor]:
    """Return CISPO's loss, and where it caps the ratio. That is only a weight, so every token keeps its gradient."""
    ratio = log_ratio.detach().exp()
    return -ratio.clamp(max=1 + clip_high) * advantages * logprobs, ratio > 1 + clip_high


def sequence_log_ratio(log_ratio: Tensor, sequence: Tensor) -> Tensor:
    """GSPO's: every token takes its response's mean log-ratio as its value, and keeps its own gradient."""
    detached = log_ratio.detach()
    mean = _spread_sums(detached, sequence) / _spread_sums(torch.ones_like(detached), sequence)
    return mean + (log_ratio - detached)


def importance_weights(
    log_ratio: Tensor, sequence: Tensor | None, bounds: tuple[float, float], mask: bool
) -> tuple[Tensor, Tensor]:
    """Return trainer-over-sampler weights, per response if `sequence` is given, and which were out of bounds."""
    weights = (log_ratio if sequence is None else _spread_sums(log_ratio, sequence)).exp()
    outside = (weights < bounds[0]) | (weights > bounds[1])
    return weights.masked_fill(outside, 0.0) if mask else weights.clamp(*bounds), outside


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased estimate of KL(policy || reference) that is never negative."""
    log_ratio = (reference - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def _spread_sums(values: Tensor, unit: Tensor) -> Tensor:
    """Give each value the sum over its unit. Units are numbered below the number of values."""
    return torch.zeros_like(values).index_add_(0, unit, values)[unit]
