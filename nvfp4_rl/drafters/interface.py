"""What the sampler asks of a drafter.

Both calls run inside a step's CUDA graph. So they never wait for the device, and their shapes follow from those of
their inputs. Some sequences may only pad the graph: they lie in the scratch page.

Axes: B sequences, T tokens, P pages of each sequence.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_rl.families.mixers import PAGE, Paged
from nvfp4_rl.model.batch import Batch


class Anchors(NamedTuple):
    """Each sequence's newest token, which the policy has drawn and has not run yet."""

    tokens: Tensor  # [B]
    positions: Tensor  # [B]
    pages: Tensor  # [B, P]
    groups: Tensor  # [B]: the same for the samples of one problem
    # The policy draws the token after position p as `backend.sample(logits, temperatures, seeds, p)`.
    temperatures: Tensor  # [B]
    seeds: Tensor  # [B]


@dataclass(frozen=True)
class Pass:
    """What the policy has just run: prompts, anchors, drafts. Later passes overwrite the slots of rejected drafts."""

    batch: Batch  # with the `taps` that the drafter asked for
    hidden: Tensor  # [T, H]: after the last norm
    owners: Tensor  # [T]: each token's sequence
    groups: Tensor  # [B]
    last_rows: Tensor  # [B]: each sequence's last token that stays
    draws: Tensor  # [B]: the token that follows it

    @cached_property
    def is_kept(self) -> Tensor:
        return torch.arange(len(self.owners), device=self.owners.device) <= self.last_rows[self.owners]

    @cached_property
    def next_tokens(self) -> Tensor:
        """[T]: the token after each that stays."""
        return self.batch.tokens.roll(-1).index_copy(0, self.last_rows.long(), self.draws.int())


class Drafter(torch.nn.Module, ABC):
    """A sampler's. Its parameters and buffers are released and restored with the policy's.

    Attributes:
        taps: the policy's hidden states that it reads. Number `n` is the input of layer `n`, or the last one's output.
        states: what it keeps of each token. The cache holds these beside the policy's, slot by slot.
        reach: how many slots after the anchor's `propose` may write, if more than it drafts.
        most_drafts: the most that it can propose.
    """

    taps: Sequence[int] = ()
    states: Sequence[Paged] = ()
    reach: int = 0
    most_drafts: int = PAGE

    @abstractmethod
    def propose(self, anchors: Anchors, count: int, states: Sequence[Tensor]) -> Tensor:
        """Return `[B, count]` tokens to follow the anchors. Each must be in the vocabulary, whatever `states` hold."""

    @abstractmethod
    def absorb(self, done: Pass, states: Sequence[Tensor]) -> None:
        """Take note of a pass. This follows every one, with drafts or without."""

    def restore(self) -> None:
        """Write what no weight update brings. Its memory is new, or was released."""


def slots_at(pages: Tensor, positions: Tensor) -> Tensor:
    """Return the slots of `[B, n]` positions."""
    return torch.add(positions % PAGE, pages.gather(1, (positions // PAGE).long()), alpha=PAGE)
