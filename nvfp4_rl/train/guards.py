"""Keeping bad gradients from the weights."""

import logging
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from nvfp4_rl.config.recipe import Optimizer

_WINDOW = 32
_LEAST_HISTORY = 5
_MAX_NON_FINITE = 3  # in a row

logger = logging.getLogger(__name__)


class Verdict(NamedTuple):
    skipped: bool
    spike: dict[str, float] | None = None  # the gradient norms of the parameters behind it


class GradientGuard:
    def __init__(self, settings: Optimizer) -> None:
        self._settings = settings
        self._non_finite = 0
        self.recent_norms: list[float] = []

    def judge(self, loss: float, grad_norm: float, norms_by_parameter: Callable[[], dict[str, float]]) -> Verdict:
        """Every rank must call this, with the same numbers."""
        if not math.isfinite(loss + grad_norm):
            self._non_finite += 1
            problem = f"the loss is {loss} and the gradient norm is {grad_norm}"
            if self._non_finite >= _MAX_NON_FINITE:
                raise FloatingPointError(f"{problem}, {self._non_finite} times in a row; the weights are untouched")
            logger.warning(f"Skipping an update: {problem}.")
            return Verdict(skipped=True)

        self._non_finite = 0
        history = self.recent_norms
        if grad_norm:  # steps with nothing to learn would make every other one a spike
            self.recent_norms = [*history, grad_norm][-_WINDOW:]
        if len(history) < _LEAST_HISTORY or grad_norm <= self._settings.spike_factor * statistics.median(history):
            return Verdict(skipped=False)
        largest = dict(sorted(norms_by_parameter().items(), key=lambda pair: -pair[1])[:3])
        sources = ", ".join(f"{name} ({norm:.3g})" for name, norm in largest.items())
        title = "Gradient spike, skipped" if self._settings.skip_spikes else "Gradient spike"
        logger.warning(
            f"{title}: norm {grad_norm:.3g} against a median of {statistics.median(history):.3g}, from {sources}."
        )
        return Verdict(self._settings.skip_spikes, largest)
