"""Which steps `checkpoint.keep_best` keeps."""

import logging
from collections.abc import Mapping
from typing import Any

from nvfp4_rl.report.run_log import conditions_of

logger = logging.getLogger(__name__)


class BestSteps:
    """The best step under each of the conditions that a run was evaluated under, since those do not compare."""

    def __init__(self, figure: str | None) -> None:
        self.step: int | None = None  # the best under the latest conditions. It is 0 if nothing beats the start
        self._figure = figure
        self._bests: dict[object, tuple[float, int]] = {}

    @property
    def to_keep(self) -> list[int]:
        return [step for _, step in self._bests.values()]

    def can_rank(self, figures: Mapping[str, Any]) -> bool:
        """Whether a run can go by its figure. That may be absent from one evaluation, but not from the first."""
        return self._figure is None or self._figure in figures or bool(self._bests)

    def add(self, step: int, figures: Mapping[str, Any]) -> None:
        """Rank a step. The earlier one wins a tie."""
        if self._figure is None:
            return
        if (value := figures.get(self._figure)) is None:
            logger.warning(f"Step {step} has no {self._figure}, so checkpoint.keep_best passes over it.")
            return
        conditions = conditions_of(figures)
        if conditions not in self._bests or value > self._bests[conditions][0]:
            self._bests[conditions] = value, step
        self.step = self._bests[conditions][1]
