"""Drafts without a model: what followed the same few tokens before, in this sequence or in another of its group.

A hash table on the device maps a group and a run of tokens to the token that last came after them. So a lookup takes
the same time in any context, and a sample's text serves its group after it has finished.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4_rl.drafters.interface import Anchors, Drafter, Pass, slots_at
from nvfp4_rl.families.mixers import PAGE, Paged

_RUNS = (1, 2, 3, 5, 8)  # the lengths that are looked up. The longest that is found wins
_ENTRIES_A_TOKEN = 8  # of the cache
_TOKEN_MASK = (1 << 24) - 1  # an entry holds a token in these bits, and its run's hash in the others


class Lookup(Drafter):
    states = (Paged(parts=1, heads=1, size=2),)  # the token itself, as an int32

    def __init__(self, cache_tokens: int, device: torch.device) -> None:
        super().__init__()
        self._bits = (_ENTRIES_A_TOKEN * cache_tokens).bit_length() - 1
        # No buffers, which a release would lose. The last entry takes the writes of rejected drafts.
        self._table = torch.zeros((1 << self._bits) + 1, dtype=torch.int64, device=device)
        self._steps_back = torch.arange(1, _RUNS[-1] + 1, dtype=torch.int32, device=device)
        # A hash is the sum of a run's tokens and its group, each times a large odd number.
        generator = torch.Generator().manual_seed(0)
        factors = torch.randint(-(1 << 63), (1 << 63) - 1, (len(_RUNS), 1 + _RUNS[-1]), generator=generator) | 1
        self._factors = (factors * (torch.arange(1 + _RUNS[-1]) <= torch.tensor(_RUNS)[:, None])).to(device)
        self._preference = torch.arange(1, len(_RUNS) + 1, device=device) * (_TOKEN_MASK + 1)

    def propose(self, anchors: Anchors, count: int, states: Sequence[Tensor]) -> Tensor:
        slots = slots_at(anchors.pages, self._before(anchors.positions)[:, :-1])
        recent = torch.cat([anchors.tokens[:, None], _tokens_in(states)[slots]], 1)  # the newest first
        drafts = []
        for _ in range(count):
            hashes = self._hashes(anchors.groups, recent)
            difference = self._table[self._places(hashes)] ^ (hashes & ~_TOKEN_MASK)
            is_found = (difference >> _TOKEN_MASK.bit_length()) == 0
            # Where nothing is found the token is repeated, which tends to meet the same experts.
            best = torch.where(is_found, difference + self._preference, recent[:, :1]).amax(1, keepdim=True)
            drafts.append(best & _TOKEN_MASK)
            recent = torch.cat([drafts[-1], recent[:, :-1]], 1)
        return torch.cat(drafts, 1)

    def absorb(self, done: Pass, states: Sequence[Tensor]) -> None:
        batch = done.batch
        assert batch.sequences.pages is not None
        tokens = _tokens_in(states)
        tokens[batch.slots] = batch.tokens
        before = self._before(batch.positions)
        slots = torch.add(before % PAGE, batch.sequences.pages[done.owners[:, None], before // PAGE], alpha=PAGE)
        hashes = self._hashes(done.groups[done.owners], tokens[slots])
        places = self._places(hashes)
        if len(batch.tokens) > len(done.groups):
            places = places.where(done.is_kept[:, None], len(self._table) - 1)
        self._table.scatter_(0, places.flatten(), ((hashes & ~_TOKEN_MASK) | batch.tokens[:, None]).flatten())

    def _before(self, positions: Tensor) -> Tensor:
        return (positions[:, None] - self._steps_back).clamp_(min=0)

    def _hashes(self, groups: Tensor, recent: Tensor) -> Tensor:
        """Return `[B, runs]`, from each sequence's newest tokens."""
        return (torch.cat([groups[:, None], recent], 1)[:, None] * self._factors).sum(2)

    def _places(self, hashes: Tensor) -> Tensor:
        return (hashes >> (64 - self._bits)) & ((1 << self._bits) - 1)


def _tokens_in(states: Sequence[Tensor]) -> Tensor:
    return states[0].view(torch.int32)[0, :, 0, 0]
