"""Which parts of the cache belong to which sequence. No tensors here: `states.py` has those.

The scheduler speaks only of tokens. How each kind of state is shared and computed again is known here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nvfp4_rl.engine.limits import CacheSizes
from nvfp4_rl.engine.pages import Match, Pages, pages_for
from nvfp4_rl.engine.requests import Completion
from nvfp4_rl.engine.snapshots import SCRATCH_SLOT, Snapshot, Snapshots
from nvfp4_rl.engine.windows import Windows
from nvfp4_rl.families.mixers import PAGE


@dataclass
class Copies:
    """What a step needs copied, as each target's source. The copies of one kind happen all at once."""

    pages: dict[int, int] = field(default_factory=dict)
    window_pages: dict[int, int] = field(default_factory=dict)
    slots: dict[int, int] = field(default_factory=dict)
    snapshots: dict[int, int] = field(default_factory=dict)  # slots too, and the only ones that follow the step


class Hit(NamedTuple):
    """A beginning of a sequence that every layer has."""

    paged: Match
    windowed: Match | None = None
    snapshot: Snapshot | None = None

    @property
    def length(self) -> int:
        return self.paged.length


class Place(NamedTuple):
    """Where one step finds a sequence's state. The last three are a `Recurrence`."""

    pages: list[int]
    window_pages: list[int]
    slot: int
    absorbed: int
    settled: int


@dataclass
class _Entry:
    pages: list[int]
    window_pages: list[int] = field(default_factory=list)
    slot: int = SCRATCH_SLOT
    absorbed: int = 0  # once the last scheduled step has run
    snapshot: Snapshot | None = None  # the last that it began from or left behind
    reusable: bool = True  # false once a part of it is from older weights


class CacheManager:
    """Layers of one kind use the same page or slot numbers."""

    def __init__(self, sizes: CacheSizes) -> None:
        self.sizes = sizes
        self.pages = Pages(sizes.pages)
        self.windows = Windows(sizes.window_pages, sizes.window, sizes.lookahead) if sizes.window_pages else None
        self.snapshots = Snapshots(sizes.slots) if sizes.slots else None
        self._entries: dict[Completion, _Entry] = {}
        self._copies = Copies()
        self._unwritten: set[int] = set()  # pages that can be found, and that the step being scheduled writes
        self._unwritten_in_windows: set[int] = set()

    @property
    def capacity(self) -> int:
        return self.pages.count * PAGE

    def match(self, tokens: Sequence[int]) -> Hit:
        """Find the longest beginning of `tokens` that need not be computed."""
        hit = Hit(self.pages.find(tokens))
        while self.windows or self.snapshots:  # each kind may shorten it to where another has nothing
            known = tokens[: hit.length]
            windowed = self.windows.find(known) if self.windows else None
            snapshot = self.snapshots.find(known) if self.snapshots else None
            length = windowed.length if windowed else snapshot.length if snapshot else 0
            if length == hit.length:
                return Hit(hit.paged, windowed, snapshot)
            hit = Hit(hit.paged.cut_to(length))
        return hit

    def has_room(self, hit: Hit, end: int, others: int) -> bool:
        """Whether a newcomer of `end` tokens fits, and leaves each of the `others` room to grow for a while."""
        needed = pages_for(end) - len(hit.paged.whole) + self.pages.unused_among(hit.paged.whole)
        return self.pages.unused >= needed + others and others != self.sizes.sequences

    def is_ready(self, hit: Hit) -> bool:
        """Whether it can be used in this step. Whole pages can, since a layer writes all keys before it reads any."""
        return not (
            hit.paged.partial in self._unwritten
            or (hit.windowed and hit.windowed.partial in self._unwritten_in_windows)
            or (hit.snapshot and hit.snapshot.slot in self._copies.snapshots)
        )

    def open(self, sequence: Completion, hit: Hit, end: int) -> None:
        """Give a newcomer what it has matched, and slots up to `end`."""
        entry = self._entries[sequence] = _Entry(self.pages.continuing(hit.paged, self._copies.pages))
        entry.pages += [self.pages.take() for _ in range(pages_for(end) - len(entry.pages))]
        if self.windows and hit.windowed:
            entry.window_pages = self.windows.pages.continuing(hit.windowed, self._copies.window_pages)
        if self.snapshots:
            entry.slot = self._take_slot(self.snapshots)
        if hit.snapshot:
            self._copies.slots[entry.slot] = hit.snapshot.slot
            entry.absorbed, entry.snapshot = hit.snapshot.absorbed, hit.snapshot

    def reserve(self, ends: Mapping[Completion, int]) -> bool:
        """Give each sequence slots up to its end, or return False and change nothing."""
        short = [(pages, end) for each, end in ends.items() if end > len(pages := self._entries[each].pages) * PAGE]
        if sum(pages_for(end) - len(pages) for pages, end in short) > self.pages.unused:
            return False
        for pages, end in short:
            pages += [self.pages.take() for _ in range(pages_for(end) - len(pages))]
        return True

    def advance(self, sequence: Completion, start: int, end: int) -> Place:
        """Call for each step that computes its tokens from `start` to `end`."""
        entry = self._entries[sequence]
        if self.windows:
            self.windows.advance(entry.window_pages, start, end)
        # A step ahead has a token that is still being drawn, and the sequence may stop before it.
        absorbed, entry.absorbed = entry.absorbed, min(end, len(sequence.tokens))
        return Place(entry.pages, entry.window_pages, entry.slot, absorbed, entry.absorbed)

    def commit(self, sequence: Completion, end: int, fork: int | None = None) -> None:
        """Let later sequences find its tokens up to `end`, which must be accepted ones, and never drafts.

        They find whole pages, and also exactly the first `fork` tokens, where others are expected to part from it.
        With recurrent layers they find only those, and the step must end there.
        """
        entry = self._entries[sequence]
        if not entry.reusable:
            return
        self._remember(entry, sequence.tokens[: end - end % PAGE])
        if not fork:
            return
        self._remember(entry, sequence.tokens[:fork])
        self._unwritten.add(entry.pages[(fork - 1) // PAGE])
        if self.windows:
            self._unwritten_in_windows.add(entry.window_pages[(fork - 1) // PAGE])
        if self.snapshots and self.snapshots.unused:
            assert fork == end
            self.snapshots.supersede(entry.snapshot)
            slot = self._take_slot(self.snapshots)
            self._copies.snapshots[slot] = entry.slot
            entry.snapshot = self.snapshots.keep(slot, sequence.tokens[:fork], entry.absorbed)

    def close(self, sequence: Completion, end: int) -> None:
        """Take its slots back. Its first `end` tokens can be found until those are needed."""
        entry = self._entries.pop(sequence)
        if entry.reusable:
            self._remember(entry, sequence.tokens[:end])
        self.pages.release(entry.pages)
        if self.windows:
            self.windows.pages.release(entry.window_pages)
        if self.snapshots and entry.reusable and 0 < entry.absorbed <= end:
            self.snapshots.supersede(entry.snapshot)
            self.snapshots.keep(entry.slot, sequence.tokens[:end], entry.absorbed)
        elif self.snapshots:
            self.snapshots.release(entry.slot)

    def forget(self) -> None:
        """Let no later sequence use what is there now."""
        self.pages.forget()
        if self.windows:
            self.windows.pages.forget()
        if self.snapshots:
            self.snapshots.forget()
        for entry in self._entries.values():
            entry.reusable = False

    def finish_step(self) -> Copies:
        """Call when a step is scheduled."""
        copies, self._copies = self._copies, Copies()
        self._unwritten.clear()
        self._unwritten_in_windows.clear()
        return copies

    def _remember(self, entry: _Entry, tokens: Sequence[int]) -> None:
        self.pages.remember(tokens, entry.pages)
        if self.windows:
            self.windows.pages.remember(tokens, entry.window_pages)

    def _take_slot(self, snapshots: Snapshots) -> int:
        slot = snapshots.take()
        self._copies.snapshots.pop(slot, None)  # one that this very step was to take
        return slot
