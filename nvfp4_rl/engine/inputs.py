"""The inputs of one sampler step, laid out in a single buffer so that one copy takes them to the GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.drafters.interface import Anchors, slots_at
from nvfp4_rl.engine.limits import CacheSizes
from nvfp4_rl.engine.pages import SCRATCH_PAGE
from nvfp4_rl.engine.requests import SamplingParams, Sets
from nvfp4_rl.engine.scheduler import Step
from nvfp4_rl.engine.snapshots import SCRATCH_SLOT
from nvfp4_rl.families.mixers import PAGE

_LARGEST_TOP_K = (1 << 31) - 1
_NO_RULE = (0, 1.0, False)


@dataclass(frozen=True)
class InputFields[Array: (np.ndarray, Tensor)]:
    """`T` tokens of `B` sequences go in, and `D` are drawn: one after each sequence's known tokens, and each draft."""

    seeds: Array  # [D] int64; first, for its alignment
    top_p: Array  # [D] float64. This and the next two are a `Truncation`, and empty if no row has one
    top_k: Array
    is_listed: Array
    temperatures: Array  # [D] float32
    rows: Array  # [D]: the token that the draw follows
    tokens: Array  # [T]
    positions: Array  # [T]
    slots: Array  # [T]
    owners: Array  # [T]: each token's sequence
    starts: Array  # [B + 1]
    lengths: Array  # [B]
    groups: Array  # [B]
    following: Array  # [B]: the token after a chunk that ends within what is known, and else -1
    earlier_rows: Array  # [B], in a step that is scheduled ahead
    pages: Array  # [B, P]
    # Each of these is empty unless the cache has such a part.
    window_slots: Array  # [T]
    window_pages: Array  # [B, P]
    recurrence: Array  # [3, B]


class Shape(NamedTuple):
    """A step's tensor sizes, and the key of its CUDA graph. In a graph each sequence has `width` tokens."""

    tokens: int
    sequences: int
    draws: int
    pages: int  # of one sequence
    width: int = 1
    sets: Sets = Sets.WHOLE

    @classmethod
    def of_decoding(cls, sequences: int, width: int, pages: int) -> "Shape":
        return cls(sequences * width, sequences, sequences * width, pages, width)


class Inputs:
    """A step's inputs on the host, and their twins on the device."""

    def __init__(self, shape: Shape, cache: CacheSizes, device: torch.device) -> None:
        rules = 0 if shape.sets == Sets.WHOLE else shape.draws
        sizes = {
            "seeds": 2 * shape.draws,
            "top_p": 2 * rules,
            "top_k": rules,
            "is_listed": rules,
            "temperatures": shape.draws,
            "rows": shape.draws,
            "tokens": shape.tokens,
            "positions": shape.tokens,
            "slots": shape.tokens,
            "owners": shape.tokens,
            "starts": shape.sequences + 1,
            "lengths": shape.sequences,
            "groups": shape.sequences,
            "following": shape.sequences,
            "earlier_rows": shape.sequences,
            "pages": shape.sequences * shape.pages,
            "window_slots": shape.tokens if cache.window_pages else 0,
            "window_pages": shape.sequences * shape.pages if cache.window_pages else 0,
            "recurrence": 3 * shape.sequences if cache.slots else 0,
        }
        self.width = shape.width
        self.sets = shape.sets
        self._host_buffer = torch.zeros(sum(sizes.values()), dtype=torch.int32)
        self._device_buffer = torch.empty_like(self._host_buffer, device=device)
        self._on_host = InputFields(**{name: part.numpy() for name, part in _split(self._host_buffer, sizes).items()})
        self.on_device = InputFields(**_split(self._device_buffer, sizes))
        self.queries: list[int] = []

    @property
    def anchors(self) -> Anchors:
        given = self.on_device
        first = slice(None, None, self.width)
        tokens, positions, temperatures, seeds = (
            each[first].contiguous() for each in (given.tokens, given.positions, given.temperatures, given.seeds)
        )
        return Anchors(tokens, positions, given.pages, given.groups, temperatures, seeds)

    def fill(self, step: Step) -> None:
        """Lay out its work. Drafts are left as 0, and so are the tokens of a step that is scheduled ahead."""
        host, work = self._on_host, step.work
        width, used = self.width, len(work)
        counts = np.full_like(host.lengths, width)
        host.lengths[:] = width
        host.tokens[:] = 0
        host.groups[:] = 0
        host.following[:] = -1
        host.earlier_rows[: len(step.earlier_rows)] = step.earlier_rows
        if work:
            completions, _, starts, ends = zip(*work, strict=True)
            host.lengths[:used] = np.array(ends) + (width - 1)
            counts[:used] = host.lengths[:used] - starts
            host.groups[:used] = [each.request.group for each in completions]
            host.seeds[: used * width] = np.repeat([each.seed for each in completions], width)
            temperatures = [each.request.sampling.temperature for each in completions]
            host.temperatures[: used * width] = np.repeat(temperatures, width)
        if self.sets != Sets.WHOLE:
            rules = [_rule(each.completion.request.sampling) for each in work] + [_NO_RULE] * (len(counts) - used)
            host.top_k[:], host.top_p[:], host.is_listed[:] = np.repeat(rules, width, axis=0).T
        host.starts[1:] = counts.cumsum()
        for row, ((completion, place, start, end), first) in enumerate(zip(work, host.starts.tolist(), strict=False)):
            if tokens := completion.tokens[start:end]:
                host.tokens[first : first + len(tokens)] = tokens
            if end < len(completion.tokens):
                host.following[row] = completion.tokens[end]
            host.pages[row, : len(place.pages)] = place.pages
        host.pages[used:, 0] = SCRATCH_PAGE
        host.rows[:] = (host.starts[1:, None] + np.arange(-width, 0)).flatten()
        host.owners[:] = owners = np.arange(len(counts)).repeat(counts)
        host.positions[:] = np.arange(len(owners)) + (host.lengths - host.starts[1:])[owners]
        host.slots[:] = host.pages[owners, host.positions // PAGE] * PAGE + host.positions % PAGE
        if host.window_slots.size:
            host.window_pages[used:, 0] = SCRATCH_PAGE
            for table, each in zip(host.window_pages, work, strict=False):
                reached = each.place.window_pages[: len(table)]
                table[: len(reached)] = reached
            host.window_slots[:] = host.window_pages[owners, host.positions // PAGE] * PAGE + host.positions % PAGE
        if host.recurrence.size:
            progress = [(each.place.slot, each.place.absorbed, each.place.settled) for each in work]
            host.recurrence.T[:] = progress + [(SCRATCH_SLOT, 0, 0)] * (len(counts) - used)
        self.queries = counts.tolist()
        # A pinned copy of its own, since the next `fill` may come before the device has read this one.
        source = self._host_buffer.pin_memory() if self._device_buffer.is_cuda else self._host_buffer
        self._device_buffer.copy_(source, non_blocking=True)

    def follow(self, used: int, drawn: Tensor, accepted: Tensor | None) -> None:
        """Give a step that is scheduled ahead the tokens that the one before drew last, and move it past its drafts."""
        given = self.on_device
        rows = given.earlier_rows[:used]
        tokens, positions, slots = (
            each.view(-1, self.width)[:used] for each in (given.tokens, given.positions, given.slots)
        )
        tokens[:, 0] = drawn.index_select(0, rows)
        if accepted is not None:
            accepted = accepted.index_select(0, rows)
            given.lengths[:used].add_(accepted)
            slots.copy_(slots_at(given.pages[:used], positions.add_(accepted[:, None])))
            if len(given.window_slots):
                given.window_slots.view(-1, self.width)[:used] = slots_at(given.window_pages[:used], positions)


def _rule(sampling: SamplingParams) -> tuple[int, float, bool]:
    if sampling.sets == Sets.WHOLE:
        return _NO_RULE
    return min(sampling.top_k or 0, _LARGEST_TOP_K), sampling.top_p or 1.0, sampling.sets == Sets.RECORDED


def _split(buffer: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    parts = dict(zip(sizes, buffer.split(list(sizes.values())), strict=True))
    return parts | {
        "seeds": parts["seeds"].view(torch.int64),
        "top_p": parts["top_p"].view(torch.float64),
        "temperatures": parts["temperatures"].view(torch.float32),
        "pages": parts["pages"].view(sizes["lengths"], -1),
        "window_pages": parts["window_pages"].view(sizes["lengths"], sizes["window_pages"] // sizes["lengths"]),
        "recurrence": parts["recurrence"].view(3, sizes["recurrence"] // 3),
    }
