"""What one forward pass is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import RecurrentState, Sequences


@dataclass(frozen=True)
class Batch:
    """`T` tokens of several sequences, end to end with no padding."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    sequences: Sequences
    key_rows: Tensor | None = None  # without a cache: the token behind each key, if sequences share some
    states: Sequence[Tensor | RecurrentState] = ()  # a sampler's, by layer. A paged one is [parts, slots, heads, size]
    slots: Tensor | None = None  # [T]: where in a paged state these tokens go
    windows: tuple[Sequences, Tensor] | None = None  # `sequences` and `slots` for windows with pages of their own
    routes: Tensor | None = None  # [T, routed layers, top_k]: experts to use instead of the routers' choice
    chosen: list[Tensor] | None = None  # receives each layer's [T, top_k] experts
    # Receives the [T, H] inputs of the layers that it names, detached. One past the last names that layer's output.
    taps: dict[int, Tensor | None] = field(default_factory=dict)
    fixed_size: bool = False  # whether the other ranks with a share of the experts have as many tokens, and few
    balance_weight: float = 0.0  # of the load-balancing loss that the backward adds

    def tapped(self, numbers: Sequence[int]) -> list[Tensor]:
        """Return these `taps`, once the pass has filled them."""
        taps = [tap for number in numbers if (tap := self.taps[number]) is not None]
        assert len(taps) == len(numbers), "a tap lies on another stage"
        return taps

    def as_keys(self, per_token: Tensor) -> Tensor:
        """Lay out what the tokens give as `sequences` expects its keys. Autograd sums a shared key's gradients."""
        return per_token if self.key_rows is None else per_token.index_select(0, self.key_rows)


def pack(sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device) -> Batch:
    """Return whole sequences as one batch."""
    counts = [len(sequence) for sequence in sequences]
    arrays = (
        np.concatenate(sequences),
        np.concatenate([*map(np.arange, counts)]),
        np.cumsum([0, *counts]),
        np.array(counts),
    )
    tokens, positions, starts, lengths = (to_device(array.astype(np.int32), device) for array in arrays)
    return Batch(tokens, positions, Sequences(starts, lengths, counts, key_starts=starts, keys=counts))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without waiting for the work that the GPU has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
