"""With `data.on_error: skip`: how many failed episodes are too many."""

import logging
from collections.abc import Sequence

from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.errors import SettingError
from nvfp4_rl.rollout.episodes import Group

logger = logging.getLogger(__name__)


class Failures:
    """A tally of one step, or of one set's evaluation. Every trainer rank counts the same groups."""

    def __init__(self, where: str, max_share: float, at_least: int = 0) -> None:
        """`at_least` episodes will be played in the end, so the first few to arrive decide nothing."""
        self._where = where
        self._max_share = max_share
        self._at_least = at_least
        self._played = 0
        self._causes: list[str] = []

    def count(self, groups: Sequence[Group]) -> None:
        self._played += sum(group.assignment.samples for group in groups)
        self._causes += [failure.cause for group in groups for failure in group.failures]
        if len(self._causes) > self._max_share * max(self._played, self._at_least):
            raise Stopped(SettingError("data.max_failed_share", f"it is {self._max_share:g}, and {self._summary()}"))

    def report(self) -> int:
        """Warn of them, and return how many there are."""
        if self._causes:
            logger.warning(f"Left out: {self._summary()}")
        return len(self._causes)

    def _summary(self) -> str:
        return (
            f"{len(self._causes)} of {self._played} episodes in {self._where} failed. In the first, {self._causes[0]}"
        )
