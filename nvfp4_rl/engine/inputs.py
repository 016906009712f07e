"""The inputs of one sampler pass, laid out in a single buffer so that one copy takes them to the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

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
        sizes = {
            "seeds": 2 * sequences,
            "temperatures": sequences,
            "rows": sequences,
            "tokens": tokens,
            "positions": tokens,
            "slots": tokens,
            "starts": sequences + 1,
            "lengths": sequences,
            "pages": sequences * pages,
        }
        self._host_buffer = torch.zeros(sum(sizes.values()), dtype=torch.int32)
        self._device_buffer = torch.empty_like(self._host_buffer, device=device)
        self._on_host = Fields(**{name: part.numpy() for name, part in _split(self._host_buffer, sizes).items()})
        self.on_device = Fields(**_split(self._device_buffer, sizes))
        self.queries: list[int] = []

    @property
    def slots(self) -> np.ndarray:
        return self._on_host.slots

    def fill(self, work: Sequence[Work], drawn: Tensor | None) -> None:
        """For a step that is scheduled ahead, the completions lack their tokens yet, and `drawn` has them."""
        host = self._on_host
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
        source = self._host_buffer.pin_memory() if self._device_buffer.is_cuda else self._host_buffer
        self._device_buffer.copy_(source, non_blocking=True)
        if drawn is not None:
            self.on_device.tokens[:used] = drawn


def _split(buffer: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    parts = dict(zip(sizes, buffer.split(list(sizes.values())), strict=True))
    return parts | {
        "seeds": parts["seeds"].view(torch.int64),
        "temperatures": parts["temperatures"].view(torch.float32),
        "pages": parts["pages"].view(sizes["lengths"], -1),
    }
