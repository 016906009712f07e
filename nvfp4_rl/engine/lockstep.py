"""Samplers of one expert-parallel group step together: if one of them has work, all run a step."""

from typing import Any, NamedTuple

import torch

from nvfp4_rl.distributed.resharding import all_gather
from nvfp4_rl.engine.scheduler import Step


class StepSync(NamedTuple):
    """What the members know of each other's step."""

    most_tokens: int  # on any one rank
    width: int | None  # that of every step with work, if they have the same
    all_wait: bool  # for the others, which ends the waiting


def sync_step(group: Any, device: torch.device, step: Step, waits: bool) -> StepSync:
    """Exchange the steps' sizes. Every member must call this, and all get the same answer."""
    own = torch.tensor([[step.tokens, step.width or 0, waits]], device=device)
    tokens, widths, waiting = all_gather(own, group).T.tolist()
    busy = [width for width, count in zip(widths, tokens, strict=True) if count]
    is_even = len(set(busy)) == 1 and busy[0] > 0
    return StepSync(max(tokens), busy[0] if is_even else None, all(waiting))
