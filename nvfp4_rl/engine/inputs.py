"""The inputs of one sampler step, laid out in a single buffer so that one copy takes them to the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.engine.pages import SCRATCH_PAGE
from nvfp4_rl.engine.scheduler import Work
from nvfp4_rl.families.mixers import PAGE


@dataclass(frozen=True)
class InputFields[Array: (np.ndarray, Tensor)]:
    """`T` tokens of `B` sequences go in, and `D` are drawn: one after each sequence's known tokens, and each draft."""

    seeds: Array  # [D] int64; first, for its alignment
    temperatures: Array  # [D] float32
    rows: Array  # [D]: the token that the draw follows
    tokens: Array  # [T]
    positions: Array  # [T]
    slots: Array  # [T]
    starts: Array  # [B + 1]
    lengths: Array  # [B]
    pages: Array  # [B, P]


class Shape(NamedTuple):
    """A step's tensor sizes, and the key of its CUDA graph. It is padded with sequences of `width` tokens."""

    tokens: int
    sequences: int
    draws: int
    pages: int  # of one sequence
    width: int = 1

    @classmethod
    def of_decoding(cls, sequences: int, width: int, pages: int) -> "Shape":
        return cls(sequences * width, sequences, sequences * width, pages, width)


class Inputs:
    """A step's inputs on the host, and their twins on the device."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        sizes = {
            "seeds": 2 * shape.draws,
            "temperatures": shape.draws,
            "rows": shape.draws,
            "tokens": shape.tokens,
            "positions": shape.tokens,
            "slots": shape.tokens,
            "starts": shape.sequences + 1,
            "lengths": shape.sequences,
            "pages": shape.sequences * shape.pages,
        }
        self._width = shape.width
        self._host_buffer = torch.zeros(sum(sizes.values()), dtype=torch.int32)
        self._device_buffer = torch.empty_like(self._host_buffer, device=device)
        self._on_host = InputFields(**{name: part.numpy() for name, part in _split(self._host_buffer, sizes).items()})
        self.on_device = InputFields(**_split(self._device_buffer, sizes))
        self.queries: list[int] = []

    @property
    def slots(self) -> np.ndarray:
        return self._on_host.slots

    def fill(self, work: Sequence[Work], drawn: Tensor | None) -> None:
        """Lay out the work. If it is scheduled ahead, the completions lack their tokens, and `drawn` has them."""
        host = self._on_host
        used = len(work)
        counts = np.full_like(host.lengths, self._width)
        draws = counts.copy()
        host.lengths[:] = counts
        tokens: list[int] = []
        for row, (completion, pages, start, end, drafts) in enumerate(work):
            tokens += completion.tokens[start:end]
            tokens += drafts
            host.pages[row, : len(pages)] = pages
        if work:
            completions, _, starts, ends, guesses = zip(*work, strict=True)
            draws[:used] = 1 + np.fromiter(map(len, guesses), np.int32, used)
            host.lengths[:used] = draws[:used] - 1 + ends
            counts[:used] = host.lengths[:used] - starts
            owner = np.arange(used).repeat(draws[:used])  # of each draw
            host.seeds[: len(owner)] = np.array([each.seed for each in completions])[owner]
            temperatures = [each.request.sampling.temperature for each in completions]
            host.temperatures[: len(owner)] = np.array(temperatures)[owner]
        host.tokens[: len(tokens)] = tokens
        host.tokens[len(tokens) :] = 0
        host.pages[used:, 0] = SCRATCH_PAGE
        host.starts[1:] = counts.cumsum()
        host.rows[:] = np.arange(len(host.rows)) + (host.starts[1:] - draws.cumsum()).repeat(draws)
        sequence = np.arange(len(counts)).repeat(counts)
        host.positions[:] = np.arange(len(sequence)) + (host.lengths - host.starts[1:])[sequence]
        host.slots[:] = host.pages[sequence, host.positions // PAGE] * PAGE + host.positions % PAGE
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
