"""The time and the GPU memory that each phase of a step takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from nvfp4_rl.config.fields import GIB
from nvfp4_rl.distributed.world import World
from nvfp4_rl.errors import UserError


class Gauge(Protocol):
    def reset(self) -> None: ...

    def peak(self) -> int:
        """Return the most bytes of the card that were in use since `reset`."""


class AllocatorGauge:
    """The driver's figure at the end, plus what PyTorch's allocator has given back since its own peak."""

    def reset(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def peak(self) -> int:
        return memory_in_use() + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()


class Phases:
    """One step's. Without a `gauge`, as on a CPU, there are only times."""

    def __init__(self, world: World, gauge: Gauge | None) -> None:
        self._world = world
        self._gauge = gauge
        self._start = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._peaks: dict[str, int] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        if self._gauge:
            self._gauge.reset()
        start = time.perf_counter()
        yield
        if self._gauge:
            torch.cuda.synchronize()
            self._peaks[name] = self._gauge.peak()
        self._seconds[name] = time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        """Memory is that of the fullest card. Every rank must call this."""
        metrics = {"seconds": time.perf_counter() - self._start}
        metrics |= {f"seconds_{name}": seconds for name, seconds in self._seconds.items()}
        if self._gauge:
            cards = self._world.gather([self._peaks])
            peaks = {f"memory_gib_{name}": max(card[name] for card in cards) / GIB for name in self._peaks}
            metrics |= {"memory_gib": max(peaks.values()), **peaks}
        return metrics


@contextmanager
def explaining_full_memory() -> Iterator[None]:
    """The same job would run out again, so this counts as a mistake in the recipe."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"the GPU's memory ran out: {error}\n"
            "`nvfp4-rl plan`, with launch.gpu_memory a few GiB below the card's, names settings that make room."
        ) from None


def memory_in_use() -> int:
    """Return the bytes of this rank's card that the driver has handed out, to any process."""
    free, total = torch.cuda.mem_get_info()
    return total - free
