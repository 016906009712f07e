"""What one forward pass is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.distributed import ProcessGroup

from nvfp4_rl.backends.operands import RecurrentState, Sequences


class Context(NamedTuple):
    """Ranks that each have as many rows of one batch."""

    group: ProcessGroup
    sequences: Sequences  # of the whole batch
    places: Tensor  # of each of its rows, among those of all ranks


@dataclass(frozen=True)
class Batch:
    """`T` tokens of several sequences, end to end with no padding."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    sequences: Sequences
    key_rows: Tensor | None = None  # without a cache: the token behind each key, if sequences share some
    context: Context | None = None  # with one, `key_rows` counts through the rows of all its ranks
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
        if self.context:
            per_token = from_all_ranks(per_token, self.context.group)
        return per_token if self.key_rows is None else per_token.index_select(0, self.key_rows)


class Borrowed(NamedTuple):
    """A sequence's first tokens, which an earlier one of the batch has too."""

    lender: int = 0  # that one's place. It has all of its own tokens
    tokens: int = 0


def pack(
    sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device, borrowed: Sequence[Borrowed] = ()
) -> Batch:
    """Return whole sequences as one batch. What they have `borrowed` gets no rows, and is only attended to."""
    borrowed = borrowed or [Borrowed()] * len(sequences)
    own = [np.arange(each.tokens, len(sequence)) for sequence, each in zip(sequences, borrowed, strict=True)]
    queries, keys = [*map(len, own)], [*map(len, sequences)]
    starts = np.cumsum([0, *queries])

    def given(*parts: Sequence[int] | np.ndarray) -> Tensor:
        return to_device(np.concatenate(parts).astype(np.int32), device)

    tokens = given(*(sequence[each.tokens :] for sequence, each in zip(sequences, borrowed, strict=True)))
    where = packed_sequences(queries, keys, device)
    if queries == keys:
        return Batch(tokens, given(*own), where)
    key_rows: list[np.ndarray] = []
    for (lender, count), (start, stop) in zip(borrowed, pairwise(starts), strict=True):
        key_rows += [starts[lender] + np.arange(count), np.arange(start, stop)]
    return Batch(tokens, given(*own), where, key_rows=given(*key_rows))


def packed_sequences(queries: Sequence[int], keys: Sequence[int], device: torch.device) -> Sequences:
    arrays = (np.cumsum([0, *queries]), np.array(keys), np.cumsum([0, *keys]))
    query_starts, lengths, key_starts = (to_device(array.astype(np.int32), device) for array in arrays)
    return Sequences(query_starts, lengths, queries, key_starts=key_starts, keys=keys)


def from_all_ranks(rows: Tensor, group: ProcessGroup) -> Tensor:
    return gather_from_sequence_parallel_region(rows, group=group)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without waiting for the work that the GPU has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
