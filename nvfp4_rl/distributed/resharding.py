"""Cutting a tensor anew that a group's ranks hold in equal runs of rows, with no rank holding more than it asks for."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def reshard(own: Tensor, group: Any, wanted: Sequence[int | None], runs: int) -> Tensor:
    """Return this rank's run of the whole, as cut into `runs`. `wanted` says which each rank gets, if any."""
    ranks = group.size()
    size = ranks * len(own) // runs
    held = [range(rank * len(own), (rank + 1) * len(own)) for rank in range(ranks)]
    asked = [range(0) if run is None else range(run * size, (run + 1) * size) for run in wanted]
    if asked == held:
        return own
    if runs == 1 and None not in wanted:
        return all_gather(own, group)
    mine = held[group.rank()]
    outgoing = [own[_within(mine, rows)] for rows in asked]
    arriving = [len(rows[_within(rows, asked[group.rank()])]) for rows in held]
    received = own.new_empty(sum(arriving), *own.shape[1:])
    dist.all_to_all_single(received, torch.cat(outgoing), arriving, list(map(len, outgoing)), group)
    return received


def all_gather(own: Tensor, group: Any) -> Tensor:
    whole = own.new_empty(group.size() * len(own), *own.shape[1:])
    dist.all_gather_into_tensor(whole, own, group=group)
    return whole


def _within(rows: range, other: range) -> slice:
    """Return the part of `rows` that is in `other` too."""
    return slice(max(other.start - rows.start, 0), max(other.stop - rows.start, 0))
