"""Megatron-Core 0.21 builds its offloading optimizer on the whole parameters, and then again on this rank's shards.

It drops the first, but PyTorch keeps the pinned memory of its FP32 copies. Only the first one's settings are ever read,
so this leaves its copies out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def applied(optimizers: Any) -> Iterator[None]:
    """Patch `megatron.core.optimizer`. The distributed optimizer builds the second from an import of its own."""
    whole = optimizers.HybridDeviceOptimizer
    optimizers.HybridDeviceOptimizer = type("OnlySettings", (whole,), {"_init_sub_optimizers": lambda _: None})
    try:
        yield
    finally:
        optimizers.HybridDeviceOptimizer = whole
