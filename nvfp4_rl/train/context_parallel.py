"""One micro-batch on several ranks. Each computes some of its rows, and attends to the keys of all.

Keys are gathered and put in order. A ring would save their memory, but would change the order of attention's sums.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

from nvfp4_rl.backends.operands import Sequences
from nvfp4_rl.model.batch import Batch, Context, from_all_ranks, packed_sequences, to_device


class ContextShare:
    """A rank's rows: one chunk from the batch's first half, and its mirror image, so that all attend to as many keys.

    Attributes:
        batch: those rows. It has `taps` of its own.
    """

    def __init__(self, whole: Batch, group: ProcessGroup) -> None:
        count, ranks, device = len(whole.tokens), group.size(), whole.tokens.device
        size = -(-count // (2 * ranks))
        chunks = np.arange(2 * ranks * size).reshape(2 * ranks, size)
        by_rank = np.stack([chunks[:ranks], chunks[: ranks - 1 : -1]], 1)
        own = by_rank[group.rank()]
        queries, keys = zip(*(piece for chunk in own for piece in _pieces(whole.sequences, chunk)), strict=True)
        rows = to_device(np.where(own < count, own, 0).ravel(), device)
        self._group = group
        self._places = to_device(by_rank.ravel().argsort()[:count], device)  # of each row, among the gathered ones
        self.batch = replace(
            whole,
            tokens=whole.tokens[rows],
            positions=whole.positions[rows],
            routes=None if whole.routes is None else whole.routes[rows],
            sequences=packed_sequences(queries, [*map(len, keys)], device),
            key_rows=whole.as_keys(self._places)[to_device(np.concatenate(keys), device)],
            context=Context(group, whole.sequences, self._places),
            taps=dict.fromkeys(whole.taps),
            balance_weight=whole.balance_weight / ranks,
        )

    def joined(self, per_row: Tensor) -> Tensor:
        """Return the whole batch's, on every rank. The backward sums all ranks' gradients."""
        return from_all_ranks(per_row, self._group).index_select(0, self._places)


def _pieces(sequences: Sequences, chunk: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield how many queries each sequence has in these rows, and which of the batch's keys they see."""
    first, stop = int(chunk[0]), int(chunk[-1]) + 1
    ends = zip(accumulate(sequences.queries), accumulate(sequences.keys), strict=True)
    for queries, keys, (row_end, key_end) in zip(sequences.queries, sequences.keys, ends, strict=True):
        if (inside := min(stop, row_end) - max(first, row_end - queries)) > 0:
            yield inside, np.arange(key_end - keys, key_end - max(row_end - stop, 0))
    for _ in range(max(first, sum(sequences.queries)), stop):  # padding repeats the first token, which sees only itself
        yield 1, np.arange(1)
