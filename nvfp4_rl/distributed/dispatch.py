"""Moving tokens to the ranks that hold their experts, and the results back."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel.mappings import all_to_all
from torch import Tensor

from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.operands import ExpertRows, Scaled
from nvfp4_rl.distributed.resharding import all_gather
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized, Scheme


class Dispatch:
    """The plan for one layer's `[T, k]` choices. On a single rank it moves nothing and never waits for the host.

    Attributes:
        layout: the rows that this rank's experts compute.
        source: each of those rows' place in what `send` returns.
        rows: `[T, k]`, where each choice lies in what `collect` returns.
    """

    def __init__(self, backend: Backend, chosen: Tensor, experts: int, group: Any) -> None:
        self._backend = backend
        self._group = group
        self._outgoing = backend.group_by_expert(chosen, experts)
        self.rows = self._outgoing.rows
        self.layout = self._outgoing
        if (ranks := group.size()) > 1:
            sent = self._outgoing.offsets.diff()
            received = all_to_all(group, sent)
            self._sent, self._received = torch.stack([sent, received]).view(2, ranks, -1).sum(2).tolist()
            local = torch.arange(experts, device=chosen.device) % (experts // ranks)
            arrivals = local.repeat_interleave(received, output_size=sum(self._received))
            self.layout = backend.group_by_expert(arrivals[:, None], experts // ranks)
        self.source = self.layout.source

    def send(self, per_token: Tensor) -> Tensor:
        if self._group.size() == 1:
            return per_token
        return all_to_all(self._group, per_token[self._outgoing.source], self._received, self._sent)

    def send_quantized(self, q: Quantized, scheme: Scheme) -> Quantized:
        """Each token takes its FP32 scale along, even one that all of them share."""
        *payload, amax = formats.to_parts(q)
        parts = [*payload, amax.expand(len(q.codes)).contiguous()]
        return formats.from_parts([self.send(part) for part in parts], scheme)

    def sort(self, arrived: Tensor) -> Tensor:
        return arrived.index_select(0, self.source)

    def collect(self, per_row: Tensor) -> Tensor:
        """Return computed rows to their tokens' ranks. Differentiable."""
        if self._group.size() == 1:
            return per_row
        return all_to_all(self._group, per_row.index_select(0, self.layout.rows[:, 0]), self._sent, self._received)

    def return_gradient(self, per_row: Tensor) -> Tensor:
        """The backward of `send` and `sort`: each token gets the sum over its rows."""
        return self._backend.combine(Scaled(self.collect(per_row)), self.rows)


class FixedDispatch(Dispatch):
    """For decoding, with as many tokens on every rank. No size depends on the routing, so a CUDA graph can hold it.

    Every rank gets all tokens, and has a row for each of their choices. Rows of other ranks' experts come last. They
    are not computed, and what returns of them is not read. It makes its own plan, sends only BF16, and has no backward.
    """

    def __init__(self, backend: Backend, chosen: Tensor, experts: int, group: Any) -> None:
        self._group = group
        ranks = group.size()
        local = experts // ranks
        owner = chosen // local
        is_its_own = owner == torch.arange(ranks, device=chosen.device)[:, None, None]
        arrivals = self._swap((chosen % local).where(is_its_own, local).flatten(0, 1))
        layout = backend.group_by_expert(arrivals, local + 1)
        self.layout = replace(
            layout, offsets=layout.offsets[:-1], expert=layout.expert.clamp(max=local - 1), usual_rows=chosen.numel()
        )
        self.source = layout.source
        choice = torch.arange(chosen.numel(), device=chosen.device).view_as(chosen)
        self.rows = choice.add(owner, alpha=chosen.numel()).int()

    def send(self, per_token: Tensor) -> Tensor:
        return all_gather(per_token, self._group)

    def collect(self, per_row: Tensor) -> Tensor:
        return self._swap(per_row.index_select(0, self.layout.rows.flatten()))

    def _swap(self, equal_parts: Tensor) -> Tensor:
        received = torch.empty_like(equal_parts)
        dist.all_to_all_single(received, equal_parts, group=self._group)
        return received


@dataclass(frozen=True)
class InPlace:
    """Stands in for a `Dispatch` when the input is sorted by expert already, as the second projection's is."""

    layout: ExpertRows
    source = None

    def send(self, rows: Tensor) -> Tensor:
        return rows

    def send_quantized(self, q: Quantized, scheme: Scheme) -> Quantized:
        return q

    def sort(self, rows: Tensor) -> Tensor:
        return rows

    def return_gradient(self, per_row: Tensor) -> Tensor:
        return per_row


Feed = Dispatch | InPlace  # how a projection's input reaches its experts
