"""The pages of layers with a sliding window. A sequence gives back those that its window has left. No tensors here."""

from collections.abc import Sequence

from nvfp4_rl.engine.pages import SCRATCH_PAGE, Match, Pages, pages_for
from nvfp4_rl.families.mixers import PAGE


class Windows:
    """A sequence's table has a place for each of its pages, and `SCRATCH_PAGE` in those that it has given back.

    `Limits.cache_sizes` makes the pool so large that it never runs out.
    """

    def __init__(self, pages: int, window: int, lookahead: int) -> None:
        self.pages = Pages(pages)
        self._window = window
        self._lookahead = lookahead

    def find(self, tokens: Sequence[int]) -> Match:
        """Return the longest beginning of `tokens` whose last window is here."""
        best = Match(0, [], None)
        table: list[int] = []
        first_of_run = 0
        for place, (page, size) in enumerate(self.pages.each_of(tokens)):
            table.append(page or SCRATCH_PAGE)
            length = place * PAGE + size
            if page and first_of_run <= self._first_needed(length):
                best = Match(length, [], page if size < PAGE else None)
            if size < PAGE:
                first_of_run = place + 1
        first = self._first_needed(best.length)
        return best._replace(whole=[SCRATCH_PAGE] * first + table[first : best.length // PAGE])

    def advance(self, table: list[int], start: int, end: int) -> None:
        """Make `table` serve a step from `start` to `end`, and its drafts."""
        first = self._first_needed(start)
        held = first
        while held and table[held - 1] != SCRATCH_PAGE:
            held -= 1
        self.pages.release(table[held:first])
        table[held:first] = [SCRATCH_PAGE] * (first - held)
        table += [self.pages.take() for _ in range(pages_for(end + self._lookahead) - len(table))]

    def _first_needed(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // PAGE
