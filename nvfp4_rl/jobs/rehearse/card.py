"""Making this GPU pass for one of the job's, and watching what its driver has handed out."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nvfp4_rl.train.phases import memory_in_use

_POLL_SECONDS = 0.02


class Card:
    """A gauge whose readings include the memory that is held back for NCCL, as the real job's would."""

    def __init__(self, size: float, held_for_nccl: float) -> None:
        total = torch.cuda.mem_get_info()[1]
        self.size = min(size, total)
        self._surplus = int(total - self.size)  # of a larger card than the job's
        self._held = torch.empty(self._surplus + int(held_for_nccl), dtype=torch.uint8, device="cuda")
        self.highest = self._recent = 0

    def reset(self) -> None:
        self._recent = 0

    def peak(self) -> int:
        self._read()
        return self._recent

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def poll() -> None:
            torch.cuda.set_device(self._held.device)
            while not done.wait(_POLL_SECONDS):
                self._read()

        thread = threading.Thread(target=poll)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _read(self) -> None:
        in_use = memory_in_use() - self._surplus
        self._recent = max(self._recent, in_use)
        self.highest = max(self.highest, in_use)
