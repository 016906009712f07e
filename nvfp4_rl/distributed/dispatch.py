"""Moving tokens to the ranks that hold their experts, and the results back."""

from typing import Any

import torch
from megatron.core.tensor_parallel.mappings import all_to_all
from torch import Tensor

from nvfp4_rl.kernels.routing import group_by_expert


class Dispatch:
    """The plan for one layer's `[T, k]` choices. On a single rank it moves nothing and never waits for the host.

    Attributes:
        groups: the rows that this rank's experts compute. Their `source` indexes what `send` returns.
        rows: `[T, k]`, where each choice lies in what `collect` returns.
    """

    def __init__(self, chosen: Tensor, experts: int, group: Any) -> None:
        self._group = group
        ranks = group.size()
        self._outgoing = self.groups = group_by_expert(chosen, experts)
        self.rows = self._outgoing.rows
        if ranks > 1:
            sent = self._outgoing.offsets.diff()
            received = all_to_all(group, sent)
            self._sent, self._received = torch.stack([sent, received]).view(2, ranks, -1).sum(2).tolist()
            local = torch.arange(experts, device=chosen.device) % (experts // ranks)
            arrivals = local.repeat_interleave(received, output_size=sum(self._received))
            self.groups = group_by_expert(arrivals[:, None], experts // ranks)

    def send(self, per_token: Tensor) -> Tensor:
        if self._group.size() == 1:
            return per_token
        return all_to_all(self._group, per_token[self._outgoing.source], self._received, self._sent)

    def collect(self, per_row: Tensor) -> Tensor:
        """Return computed rows to their tokens' ranks. Differentiable."""
        if self._group.size() == 1:
            return per_row
        return all_to_all(self._group, per_row.index_select(0, self.groups.rows[:, 0]), self._sent, self._received)
