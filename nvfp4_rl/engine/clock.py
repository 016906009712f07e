"""Timing a step on the device, without waiting for it."""

import time

import torch


class Clock:
    """It starts when the device has done what it was given before, and stops when it has done what came since."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._times: list[float] = []
        self._mark()

    def stop(self) -> None:
        self._mark()

    def wait(self) -> None:
        if self._events:
            self._events[1].synchronize()

    @property
    def seconds(self) -> float:
        return self._events[0].elapsed_time(self._events[1]) / 1e3 if self._events else self._times[1] - self._times[0]

    def _mark(self) -> None:
        if self._events:
            self._events[len(self._times)].record()
        self._times.append(time.perf_counter())
