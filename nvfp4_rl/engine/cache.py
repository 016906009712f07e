"""Which slots of the cache belong to which sequence. No tensors here: `states.py` has those.

The scheduler speaks only of tokens. That a state is paged, and so can be shared and computed again, is known here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nvfp4_rl.engine.pages import Match, Pages, pages_for
from nvfp4_rl.engine.requests import Completion
from nvfp4_rl.families.mixers import PAGE

type Copies = list[tuple[int, int]]  # (from, to): pages to copy before a step, all at once


@dataclass
class _Entry:
    pages: list[int]
    reusable: bool = True  # false once a part of it is from older weights


class CacheManager:
    """Which slots each running sequence has. All paged layers use the same page numbers."""

    def __init__(self, tokens: int) -> None:
        self.pages = Pages(pages_for(tokens))
        self._entries: dict[Completion, _Entry] = {}
        self._copies: Copies = []
        self._unwritten: set[int] = set()  # pages that can be found, and that the step being scheduled writes

    @property
    def capacity(self) -> int:
        return self.pages.count * PAGE

    def match(self, tokens: Sequence[int]) -> Match:
        """Find the longest beginning of `tokens` that need not be computed."""
        return self.pages.find(tokens)

    def has_room(self, match: Match, end: int, others: int) -> bool:
        """Whether a newcomer of `end` tokens fits, and leaves each of the `others` room to grow for a while."""
        needed = pages_for(end) - len(match.whole) + self.pages.unused_among(match.whole)
        return self.pages.unused >= needed + others

    def is_ready(self, match: Match) -> bool:
        """Whether it can be used in this step. Whole pages can, since a layer writes all keys before it reads any."""
        return match.partial not in self._unwritten

    def open(self, sequence: Completion, match: Match, end: int) -> None:
        """Give a newcomer what it has matched, and slots up to `end`."""
        self.pages.share(match.whole)
        own = [self.pages.take() for _ in range(pages_for(end) - len(match.whole))]
        if match.partial is not None:
            self._copies.append((match.partial, own[0]))
        self._entries[sequence] = _Entry(match.whole + own)

    def reserve(self, ends: Mapping[Completion, int]) -> bool:
        """Give each sequence slots up to its end, or return False and change nothing."""
        short = [(pages, end) for each, end in ends.items() if end > len(pages := self._entries[each].pages) * PAGE]
        if sum(pages_for(end) - len(pages) for pages, end in short) > self.pages.unused:
            return False
        for pages, end in short:
            pages += [self.pages.take() for _ in range(pages_for(end) - len(pages))]
        return True

    def commit(self, sequence: Completion, end: int, fork: int | None = None) -> None:
        """Let later sequences find its tokens up to `end`, which must be accepted ones, and never drafts.

        They find whole pages, and also exactly the first `fork` tokens, where others are expected to part from it.
        """
        entry = self._entries[sequence]
        if entry.reusable:
            self.pages.remember(sequence.tokens[: end - end % PAGE], entry.pages)
            if fork:
                self.pages.remember(sequence.tokens[:fork], entry.pages)
                self._unwritten.add(entry.pages[(fork - 1) // PAGE])

    def close(self, sequence: Completion, end: int) -> None:
        """Take its slots back. Its first `end` tokens can be found until those are needed."""
        entry = self._entries.pop(sequence)
        if entry.reusable:
            self.pages.remember(sequence.tokens[:end], entry.pages)
        self.pages.release(entry.pages)

    def forget(self) -> None:
        """Let no later sequence use what is there now."""
        self.pages.forget()
        for entry in self._entries.values():
            entry.reusable = False

    def pages_of(self, sequence: Completion) -> list[int]:
        return self._entries[sequence].pages

    def finish_step(self) -> Copies:
        """Call when a step is scheduled. Return what is to be copied before it."""
        copies, self._copies = self._copies, []
        self._unwritten.clear()
        return copies
