"""Packing sequences into micro-batches, the same number on every data-parallel rank."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import RaggedSets
from nvfp4_rl.engine.requests import KeptSets
from nvfp4_rl.model.batch import Batch, Borrowed, pack, to_device
from nvfp4_rl.rollout.prefixes import Prefix
from nvfp4_rl.train.samples import Sample

_KEYS_FOR_A_TOKEN = 8  # so many of a borrowed prefix's keys, with their gradients, take about a token's memory
_LEAST_SHARE = 0.25  # of a sample that its prefix must be. Sharing makes attention's backward slower


@dataclass(frozen=True)
class MicroBatch:
    """`rows` and all after it have one entry for each scored token."""

    batch: Batch
    members: list[int]  # the samples' numbers
    rows: Tensor  # the row of `batch` that predicts the token
    targets: Tensor
    sequence: Tensor  # the place of its sample in `members`
    columns: dict[str, Tensor]
    kept: RaggedSets | None = None


def worth_sharing(prefix: Prefix | None, length: int) -> Prefix | None:
    return prefix if prefix and prefix.length >= _LEAST_SHARE * length else None


def split_by_prefix(
    lengths: Sequence[int], prefixes: Sequence[Prefix | None], max_tokens: int, ranks: int, sharing: int = 1
) -> list[list[int]]:
    """`split`, with sequences of one prefix together as far as they fit in a bin, and in a rank's share.

    Of the `sharing` ranks that split a bin's rows, one may get all the copies of a prefix's keys.
    """
    most = min(max_tokens, sum(lengths) // ranks)
    bundles: list[list[int]] = []
    sizes: list[int] = []
    last_of: dict[Prefix, int] = {}
    for number, (length, prefix) in enumerate(zip(lengths, prefixes, strict=True)):
        if prefix and prefix in last_of:
            keys = prefix.length * min(sharing, _KEYS_FOR_A_TOKEN) // _KEYS_FOR_A_TOKEN
            place, size = last_of[prefix], length - prefix.length + keys
            if sizes[place] + size <= most:
                bundles[place].append(number)
                sizes[place] += size
                continue
        if prefix:
            last_of[prefix] = len(bundles)
        bundles.append([number])
        sizes.append(length)
    return [[number for place in places for number in bundles[place]] for places in split(sizes, max_tokens, ranks)]


def split(lengths: Sequence[int], max_tokens: int, ranks: int) -> list[list[int]]:
    """Spread sequences evenly over the fewest bins, a multiple of `ranks`, in which they keep `max_tokens`."""
    longest_first = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    count = -(-sum(min(length, max_tokens) for length in lengths) // (max_tokens * ranks)) * ranks
    while True:
        bins: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, place) for place in range(count)]
        for number in longest_first:
            load, place = heapq.heappop(loads)
            if load and load + lengths[number] > max_tokens:
                break
            bins[place].append(number)
            heapq.heappush(loads, (load + lengths[number], place))
        else:
            return bins
        count += ranks


def micro_batch(
    samples: Mapping[int, Sample], members: list[int], device: torch.device, prefixes: Sequence[Prefix | None] = ()
) -> MicroBatch:
    """Pack the `members`. A rank with none still runs one token, because its experts serve the other ranks.

    `prefixes` are by the samples' numbers. Members with the same one share its rows.
    """
    chosen = [samples[number] for number in members] or [filler(samples[0])]
    borrowed = _borrowed([prefixes[number] for number in members] if prefixes and members else [None] * len(chosen))
    batch = pack([sample.tokens[:-1] for sample in chosen], device, borrowed)
    # Where each one's first token would lie, if it had all of its rows.
    starts = np.cumsum(batch.sequences.queries) - batch.sequences.keys
    routes = [
        sample.routes[each.tokens :] for sample, each in zip(chosen, borrowed, strict=True) if sample.routes is not None
    ]

    def joined(arrays: Sequence[np.ndarray | Tensor | None]) -> Tensor:
        return to_device(np.concatenate(arrays), device)  # type: ignore[arg-type]

    return MicroBatch(
        replace(batch, routes=joined(routes)) if routes else batch,
        members,
        rows=joined([start + sample.loss_positions - 1 for start, sample in zip(starts, chosen, strict=True)]),
        targets=joined([sample.tokens[sample.loss_positions] for sample in chosen]),
        sequence=joined([np.full(len(sample.loss_positions), place) for place, sample in enumerate(chosen)]),
        columns={name: joined([sample.columns[name] for sample in chosen]) for name in chosen[0].columns},
        kept=_kept_sets(chosen, device),
    )


def _borrowed(prefixes: Sequence[Prefix | None]) -> list[Borrowed]:
    first: dict[Prefix, int] = {}
    return [
        Borrowed(first[prefix], prefix.length) if prefix and first.setdefault(prefix, place) != place else Borrowed()
        for place, prefix in enumerate(prefixes)
    ]


def _kept_sets(samples: Sequence[Sample], device: torch.device) -> RaggedSets | None:
    if not any(sample.kept for sample in samples):
        return None
    joined = KeptSets()
    for sample in samples:
        if not sample.kept or len(sample.kept.sizes) != len(sample.loss_positions):
            raise ValueError("only some of the tokens to train on have the sets that top-k or top-p kept.")
        joined.extend(sample.kept)
    sizes = np.array(joined.sizes)
    arrays = np.frombuffer(joined.tokens, np.int32), sizes.cumsum() - sizes, sizes
    return RaggedSets(*(to_device(array, device) for array in arrays))


def filler(like: Sample) -> Sample:
    columns = {name: column[:0].clone() for name, column in like.columns.items()}
    return Sample(like.tokens[:2], like.loss_positions[:0], columns, None if like.routes is None else like.routes[:1])
