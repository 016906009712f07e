"""What one forward pass is given."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import Sequences


@dataclass(frozen=True)
class Batch:
    """`T` tokens of several sequences, end to end with no padding."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    sequences: Sequences
    cache: Tensor | None = None  # [layers, parts, slots, heads, size]: the sampler's keys and values, or latents
    slots: Tensor | None = None  # [T]: where in `cache` these tokens go
    routes: Tensor | None = None  # [T, routed layers, top_k]: experts to use instead of the routers' choice
    chosen: list[Tensor] | None = None  # receives each layer's [T, top_k] experts
    fixed_size: bool = False  # whether the other ranks with a share of the experts have as many tokens, and few
    balance_weight: float = 0.0  # of the load-balancing loss that the backward adds


def pack(sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device) -> Batch:
    """Return whole sequences as one batch."""
    lengths = np.array([len(sequence) for sequence in sequences])
    starts = np.concatenate([[0], lengths.cumsum()])
    positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
    tensors = [
        to_device(array.astype(np.int32), device) for array in (np.concatenate(sequences), positions, starts, lengths)
    ]
    return Batch(tensors[0], tensors[1], Sequences(tensors[2], tensors[3], lengths.tolist()))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without waiting for the work that the GPU has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
