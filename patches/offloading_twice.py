"""Megatron-Core 0.21 builds its offloading optimizer on the whole parameters, and then again on this rank's shards.

It drops the first, but PyTorch keeps the pinned memory of its FP32 copies. Only the first one's settings are ever read,
so this leaves its copies out.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import megatron.core.optimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer


class _OnlySettings(HybridDeviceOptimizer):
    def _init_sub_optimizers(self) -> None:
        pass


@contextmanager
def applied() -> Iterator[None]:
    """For building a distributed optimizer, which has its own import of the class for the second."""
    megatron.core.optimizer.HybridDeviceOptimizer = _OnlySettings
    try:
        yield
    finally:
        megatron.core.optimizer.HybridDeviceOptimizer = HybridDeviceOptimizer
