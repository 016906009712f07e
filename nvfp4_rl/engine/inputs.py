"""The inputs of one sampler pass, laid out in a single buffer so that one copy takes them to the GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import PAGE
from nvfp4_rl.engine.requests import Completion
from nvfp4_rl.engine.scheduler import SCRATCH_PAGE, Admission


@dataclass(frozen=True)
class Fields[Array: (np.ndarray, Tensor)]:
    """`T` tokens of `B` sequences go in, and `S` tokens are sampled."""

    seeds: Array  # [S] int64; first, for its alignment
    temperatures: Array  # [S] float32
    rows: Array  # [S]: the token that each sample follows
    tokens: Array  # [T]
    positions: Array  # [T]
    slots: Array  # [T]
    starts: Array  # [B + 1]
    lengths: Array  # [B]
    pages: Array  # [B, P]


class Inputs:
    """Fields on the host, and their twins on the device. Unfilled rows are harmless one-token sequences."""

    def __init__(self, tokens: int, sequences: int, samples: int, pages: int, device: torch.device) -> None:
        sizes = [2 * samples, samples, samples, tokens, tokens, tokens, sequences + 1, sequences, sequences * pages]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        host, self.device = (_split(buffer, sizes, pages) for buffer in (self._host, self._device))
        self._fields = Fields(*(getattr(host, field.name).numpy() for field in fields(host)))
        self.most_queries = 1

    def fill_decode(self, running: Mapping[Completion, list[int]]) -> None:
        host = self._fields
        count = len(running)
        host.starts[:] = np.arange(len(host.starts))
        host.rows[:] = np.arange(len(host.rows))
        host.lengths[:count] = [len(completion.tokens) for completion in running]
        host.lengths[count:] = 1
        host.tokens[:count] = [completion.tokens[-1] for completion in running]
        host.tokens[count:] = 0
        for row, pages in enumerate(running.values()):
            host.pages[row, : len(pages)] = pages
        host.pages[count:, 0] = SCRATCH_PAGE
        host.positions[:] = host.lengths - 1
        self._finish(host.rows, list(running))

    def fill_prefill(self, admissions: Sequence[Admission], running: Mapping[Completion, list[int]]) -> None:
        host = self._fields
        leaders = [admission.members[0] for admission in admissions]
        host.lengths[:] = [len(leader.tokens) for leader in leaders]
        host.starts[1:] = host.lengths.cumsum()
        host.tokens[:] = np.concatenate([leader.tokens for leader in leaders])
        for row, leader in enumerate(leaders):
            host.pages[row, : len(running[leader])] = running[leader]
        sequence = np.arange(len(leaders)).repeat(host.lengths)
        host.positions[:] = np.arange(len(host.tokens)) - host.starts[sequence]
        host.rows[:] = (host.starts[1:] - 1).repeat([len(admission.members) for admission in admissions])
        self.most_queries = int(host.lengths.max())
        self._finish(sequence, [member for admission in admissions for member in admission.members])

    def _finish(self, sequence: np.ndarray, sampled: list[Completion]) -> None:
        host = self._fields
        host.slots[:] = host.pages[sequence, host.positions // PAGE] * PAGE + host.positions % PAGE
        host.seeds[: len(sampled)] = [completion.request.seeds[completion.index] for completion in sampled]
        host.temperatures[: len(sampled)] = [completion.request.temperature for completion in sampled]
        self._device.copy_(self._host, non_blocking=True)


def _split(buffer: Tensor, sizes: list[int], pages: int) -> Fields[Tensor]:
    seeds, temperatures, *plain, table = buffer.split(sizes)
    return Fields(seeds.view(torch.int64), temperatures.view(torch.float32), *plain, table.view(-1, pages))  # type: ignore[call-arg]
