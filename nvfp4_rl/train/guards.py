"""Keeping bad gradients from the weights."""

import logging
import math
import statistics
from typing import NamedTuple

import torch
import torch.distributed as dist

from nvfp4_rl.config.recipe import Optimizer
from nvfp4_rl.model.language_model import LanguageModel

_WINDOW, _LEAST_HISTORY = 32, 5
_MAX_NON_FINITE = 3  # in a row

logger = logging.getLogger(__name__)


class Verdict(NamedTuple):
    skipped: bool
    spike: dict[str, float] | None = None  # the gradient norms of the parameters behind it


class GradientGuard:
    def __init__(self, model: LanguageModel, settings: Optimizer) -> None:
        self._model, self._settings, self._non_finite = model, settings, 0
        self.recent_norms: list[float] = []

    def judge(self, loss: float, grad_norm: float) -> Verdict:
        """Every rank must call this, with the same numbers."""
        if not math.isfinite(loss + grad_norm):
            self._non_finite += 1
            problem = f"the loss is {loss} and the gradient norm is {grad_norm}"
            if self._non_finite >= _MAX_NON_FINITE:
                raise FloatingPointError(
                    f"{problem}, {self._non_finite} times in a row; the weights are untouched"
                )
            logger.warning(f"Skipping an update: {problem}.")
            return Verdict(skipped=True)

        self._non_finite, history = 0, self.recent_norms
        if grad_norm:  # steps with nothing to learn would make every other one a spike
            self.recent_norms = [*history, grad_norm][-_WINDOW:]
        if len(history) < _LEAST_HISTORY or grad_norm <= self._settings.spike_factor * statistics.median(
            history
        ):
            return Verdict(skipped=False)
        largest = self._largest_gradients()
        logger.warning(
            f"Gradient spike{', skipped' * self._settings.skip_spikes}: norm {grad_norm:.3g} against a median of "
            f"{statistics.median(history):.3g}, from {', '.join(f'{name} ({norm:.3g})' for name, norm in largest.items())}."
        )
        return Verdict(self._settings.skip_spikes, largest)

    def _largest_gradients(self, count: int = 3) -> dict[str, float]:
        """Each rank has the reduced gradient of its own shard of a parameter, so the squares add up."""
        choices = self._model.blueprint.policy.choices
        numbers = {name: number for number, name in enumerate(choices)}
        squares = torch.zeros(len(choices), device=self._model.blueprint.device)
        for weight, module in self._model.holders():
            shard = getattr(module.weight, "main_param", None)
            if shard is not None and shard.grad is not None and not getattr(module.weight, "shared", False):
                squares[numbers[weight.name]] = shard.grad.norm().square()
        dist.all_reduce(squares)
        norms = zip(
            (choice.weight.label for choice in choices.values()), squares.sqrt().tolist(), strict=True
        )
        return dict(sorted(norms, key=lambda pair: -pair[1])[:count])
