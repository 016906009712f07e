"""Which steps `checkpoint.keep_best` keeps."""

from collections.abc import Mapping
from typing import Any

type _Sets = frozenset[tuple[str, int]]  # each one's count of problems


class BestSteps:
    """Figures from other evaluation sets do not compare, so there is a best step for each choice of sets."""

    def __init__(self, figure: str | None) -> None:
        self.step: int | None = None  # the best on the latest sets
        self._figure = figure
        self._bests: dict[_Sets, tuple[float, int]] = {}

    @property
    def to_keep(self) -> list[int]:
        return [step for _, step in self._bests.values()]

    def is_ranked_by(self, figures: Mapping[str, Any]) -> bool:
        """A reward's field may be absent from one evaluation, but not from the first."""
        return self._figure is None or self._figure in figures or bool(self._bests)

    def add(self, step: int, figures: Mapping[str, Any]) -> None:
        """The earlier step wins a tie."""
        if self._figure is None or (value := figures.get(self._figure)) is None:
            return
        sets = frozenset((key, count) for key, count in figures.items() if key.startswith("problems"))
        if sets not in self._bests or value > self._bests[sets][0]:
            self._bests[sets] = value, step
        self.step = self._bests[sets][1]
