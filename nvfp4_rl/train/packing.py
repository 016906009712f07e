"""Packing sequences into micro-batches, the same number on every data-parallel rank."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import RaggedSets
from nvfp4_rl.engine.requests import KeptSets
from nvfp4_rl.model.batch import Batch, pack, to_device
from nvfp4_rl.train.samples import Sample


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


def micro_batch(samples: Mapping[int, Sample], members: list[int], device: torch.device) -> MicroBatch:
    """Pack the `members`. A rank with none still runs one token, because its experts serve the other ranks."""
    chosen = [samples[number] for number in members] or [filler(samples[0])]
    starts = np.cumsum([0] + [len(sample.tokens) - 1 for sample in chosen[:-1]])

    def joined(arrays: Sequence[np.ndarray | Tensor | None]) -> Tensor:
        return to_device(np.concatenate(arrays), device)  # type: ignore[arg-type]

    batch = pack([sample.tokens[:-1] for sample in chosen], device)
    return MicroBatch(
        batch if chosen[0].routes is None else replace(batch, routes=joined([sample.routes for sample in chosen])),
        members,
        rows=joined([start + sample.loss_positions - 1 for start, sample in zip(starts, chosen, strict=True)]),
        targets=joined([sample.tokens[sample.loss_positions] for sample in chosen]),
        sequence=joined([np.full(len(sample.loss_positions), place) for place, sample in enumerate(chosen)]),
        columns={name: joined([sample.columns[name] for sample in chosen]) for name in chosen[0].columns},
        kept=_kept_sets(chosen, device),
    )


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
