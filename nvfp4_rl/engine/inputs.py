"""The inputs of one sampler pass, laid out in a single buffer so that one copy takes them to the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import PAGE
from nvfp4_rl.engine.pages import SCRATCH_PAGE
from nvfp4_rl.engine.scheduler import Work


@dataclass(frozen=True)
class Fields[Array: (np.ndarray, Tensor)]:
    """`T` tokens of `B` sequences go in, and a token is drawn after each sequence's last."""

    seeds: Array  # [B] int64; first, for its alignment
    temperatures: Array  # [B] float32
    rows: Array  # [B]: that last token
    tokens: Array  # [T]
    positions: Array  # [T]
    slots: Array  # [T]
    starts: Array  # [B + 1]
    lengths: Array  # [B]
    pages: Array  # [B, P]


class Inputs:
    """Fields on the host, and their twins on the device. Unfilled rows are harmless one-token sequences."""

    def __init__(self, tokens: int, sequences: int, pages: int, device: torch.device) -> None:
        sizes = [
            2 * sequences,
            sequences,
            sequences,
            tokens,
            tokens,
            tokens,
            sequences + 1,
            sequences,
            sequences * pages,
        ]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32)
        self._device = torch.empty_like(self._host, device=device)
        host, self.device = (_split(buffer, sizes, pages) for buffer in (self._host, self._device))
        self._fields = Fields(*(getattr(host, field.name).numpy() for field in fields(host)))
        self.queries: list[int] = []

    @property
    def slots(self) -> np.ndarray:
        return self._fields.slots

    def fill(self, work: Sequence[Work], drawn: Tensor | None) -> None:
        """`drawn` are the tokens, if only the device knows them yet."""
        host = self._fields
        used = len(work)
        counts = np.ones_like(host.lengths)
        counts[:used] = [each.end - each.start for each in work]
        host.starts[1:] = counts.cumsum()
        host.rows[:] = host.starts[1:] - 1
        host.lengths[:used] = [each.end for each in work]
        host.lengths[used:] = 1
        tokens = [token for each in work for token in each.completion.tokens[each.start : each.end]]
        host.tokens[: len(tokens)] = tokens
        host.tokens[len(tokens) :] = 0
        for row, each in enumerate(work):
            host.pages[row, : len(each.pages)] = each.pages
        host.pages[used:, 0] = SCRATCH_PAGE
        sequence = np.arange(len(counts)).repeat(counts)
        host.positions[:] = np.arange(len(sequence)) + (host.lengths - host.starts[1:])[sequence]
        host.slots[:] = host.pages[sequence, host.positions // PAGE] * PAGE + host.positions % PAGE
        host.seeds[:used] = [each.completion.seed for each in work]
        host.temperatures[:used] = [each.completion.request.temperature for each in work]
        self.queries = counts.tolist()
        # A pinned copy of its own, since the next `fill` may come before the device has read this one.
        self._device.copy_(self._host.pin_memory() if self._device.is_cuda else self._host, non_blocking=True)
        if drawn is not None:
            self.device.tokens[:used] = drawn


def _split(buffer: Tensor, sizes: list[int], pages: int) -> Fields[Tensor]:
    seeds, temperatures, *plain, table = buffer.split(sizes)
    return Fields(seeds.view(torch.int64), temperatures.view(torch.float32), *plain, table.view(-1, pages))  # type: ignore[call-arg]
