"""Samplers of one expert-parallel group step together: if one of them has work, all run a step."""

from typing import Any, NamedTuple

import torch

from nvfp4_rl.distributed.resharding import all_gather
from nvfp4_rl.engine.requests import Sets
from nvfp4_rl.engine.scheduler import Step


class StepSync(NamedTuple):
    """What the members know of each other's step."""

    most_sequences: int  # on any one rank
    all_decode: bool  # of those with work
    drafts: int  # for each sequence of every member
    sets: Sets  # the highest, so that all record their graphs in the same steps
    all_wait: bool  # for the others, which ends the waiting


def sync_step(group: Any, device: torch.device, step: Step, waits: bool, drafts: int | None = None) -> StepSync:
    """Exchange the steps' sizes. Every member must call this, and all get the same answer.

    `drafts` is how many this member would like, or None if it has no room for any. The first with work decides.
    """
    wish = -1 if drafts is None else drafts
    own = torch.tensor([[len(step.work), step.only_decodes, wish, int(step.sets), waits]], device=device)
    members = all_gather(own, group).tolist()
    all_wait = all(waiting for *_, waiting in members)
    if not (busy := [member for member in members if member[0]]):
        return StepSync(0, False, 0, Sets.WHOLE, all_wait)
    sequences, decoding, wishes, sets, _ = zip(*busy, strict=True)
    agreed = wishes[0] if all(decoding) and min(wishes) >= 0 else 0
    return StepSync(max(sequences), all(decoding), agreed, Sets(max(sets)), all_wait)
