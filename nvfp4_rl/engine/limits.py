"""How much a sampler takes on. It imports no torch, so that `plan` can ask at once."""

from dataclasses import dataclass

PREFILL_TOKENS = 8192  # in one step; a longer prompt takes several


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_length: int  # of a prompt with its response
    cache_tokens: int
    step_tokens: int = PREFILL_TOKENS
    max_drafts: int = 7  # for each sequence in a step, if there is a drafter
