"""Timing GPU work."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch


def kernel_seconds(work: Callable[[], object], repeats: int = 15) -> float:
    """Return the median time of `work` replayed from a CUDA graph, with a cold L2 cache."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _cache_filler().sum()  # reading leaves no dirty lines for the timed work to write back
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def wall_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """Return the median time of `work`, host included, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def busy_seconds(work: Callable[[], object]) -> float:
    """Return the time for which some kernel of `work` runs. In the rest, the GPU waits for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        work()
        torch.cuda.synchronize()
    kernels = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    busy = reached = 0.0
    for start, end in sorted((kernel.time_range.start, kernel.time_range.end) for kernel in kernels):
        busy = busy + max(end - max(start, reached), 0)
        reached = max(end, reached)
    return busy / 1e6


@cache
def bandwidth() -> float:
    """Return the bytes read plus written per second by a large copy: the basis of every memory floor."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / wall_seconds(lambda: [target.copy_(source) for _ in range(20)]) * 20


@cache
def _cache_filler() -> torch.Tensor:
    return torch.ones(1 << 26, device="cuda")
