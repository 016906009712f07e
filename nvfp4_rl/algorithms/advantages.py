"""From rewards to advantages."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_NO_SPREAD = 1e-6  # below this a standard deviation is rounding, and dividing by it would explode


def group_advantages(rewards: Tensor, baseline: Literal["mean", "leave_one_out"], normalize: bool) -> Tensor:
    """Compare each of one prompt's rewards with the whole group's mean, or with that of the others in it.

    Either is normalized by the whole group's spread. That of the others may be nearly 0 beside a lone success.
    """
    size = len(rewards)
    if size == 1:
        return torch.zeros(1)
    differences = rewards.double()[:, None] - rewards.double()  # equal rewards cancel exactly
    advantages = differences.sum(1) / (size - 1 if baseline == "leave_one_out" else size)
    if normalize:
        spread = differences.std(1)
        advantages = advantages / torch.where(spread > _NO_SPREAD, spread, 1.0)
    return advantages.float()


def gae(rewards: Tensor, values: Sequence[Tensor], gamma: float, lam: float) -> list[Tensor]:
    """Generalized advantage estimates for responses that each get one reward, after their last token."""
    lengths = torch.tensor([len(row) for row in values])
    padded = pad_sequence(list(values), batch_first=True).to(rewards.dtype)
    errors = gamma * torch.nn.functional.pad(padded[:, 1:], (0, 1)) - padded
    errors[torch.arange(len(values)), lengths - 1] += rewards
    for position in reversed(range(errors.shape[1] - 1)):
        errors[:, position] += gamma * lam * errors[:, position + 1]
    return [row[:length] for row, length in zip(errors, lengths.tolist(), strict=True)]


def whiten(advantages: Tensor) -> Tensor:
    spread = advantages.std(correction=0)
    return (advantages - advantages.mean()) / (spread if spread > _NO_SPREAD else 1.0)


def overlong_penalty(lengths: Tensor, limit: int, ramp: int, penalty: float) -> Tensor:
    """DAPO's: 0 up to `limit - ramp` tokens, rising evenly to `penalty` at `limit`."""
    if not ramp:
        return torch.zeros(len(lengths))
    return penalty * ((lengths - (limit - ramp)) / ramp).clamp(0, 1)
