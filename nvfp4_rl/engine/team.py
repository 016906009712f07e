"""Samplers that share their experts. They go in rounds, and if one of them has work, all run a pass."""

from typing import Any, NamedTuple

import torch

from nvfp4_rl.distributed.resharding import all_gather
from nvfp4_rl.engine.scheduler import Step


class Round(NamedTuple):
    most_tokens: int  # on any one rank
    only_decodes: bool
    all_wait: bool  # for the others, which ends the waiting


def agree(group: Any, device: torch.device, step: Step, waits: bool) -> Round:
    """Every member must call this, and all get the same answer."""
    own = torch.tensor([[step.tokens, step.only_decodes, waits]], device=device)
    tokens, only_decodes, waiting = all_gather(own, group).T.tolist()
    return Round(max(tokens), all(only_decodes), all(waiting))
