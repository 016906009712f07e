"""How much a sampler takes on. It imports no torch, so that `plan` can ask at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nvfp4_rl.engine.pages import pages_for
from nvfp4_rl.families.mixers import PAGE, Paged, Recurrent, State

PREFILL_TOKENS = 8192  # in one step; a longer prompt takes several


class CacheSizes(NamedTuple):
    """What a cache has room for, beside a page and a slot of scratch."""

    pages: int
    sequences: int | None = None  # that can run at once, if pages are not the only limit
    slots: int = 0  # of recurrent layers
    window_pages: int = 0  # in a pool of their own. Without one, layers with a window keep all of their pages
    window: int = 0  # the widest of that pool
    drafts: int = 0  # the most in a step

    @property
    def lookahead(self) -> int:
        """How far the device may write past the host's tokens: the drafts of this step, and of the one before."""
        return 2 * self.drafts

    def pages_of(self, state: Paged) -> int:
        return self.window_pages if state.window and self.window_pages else self.pages

    def bytes_of(self, state: State) -> int:
        if isinstance(state, Recurrent):
            return self.slots * state.sequence_bytes(self.drafts)
        return self.pages_of(state) * PAGE * state.token_bytes


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_length: int  # of a prompt with its response
    cache_tokens: int
    step_tokens: int = PREFILL_TOKENS
    max_drafts: int = 7  # for each sequence in a step, if there is a drafter
    cache_sequences: int | None = None  # whose recurrent states or windows it keeps; by default twice `max_batch`

    def cache_sizes(self, states: Sequence[State], has_drafter: bool) -> CacheSizes:
        sizes = CacheSizes(pages_for(self.cache_tokens), drafts=self.max_drafts if has_drafter else 0)
        sequences = self.cache_sequences or 2 * self.max_batch
        if any(isinstance(state, Recurrent) for state in states):
            return sizes._replace(sequences=sequences, slots=sequences)
        if window := max((state.window or 0 for state in states if isinstance(state, Paged)), default=0):
            # Both ends of what a sequence holds may lie within a page, and so may both ends of its part of a step.
            pages = sequences * (pages_for(window + sizes.lookahead) + 2) + pages_for(self.step_tokens)
            if pages < sizes.pages:
                return sizes._replace(sequences=sequences, window_pages=pages, window=window)
        return sizes
