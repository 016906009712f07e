"""The slots of recurrent layers. One that no sequence uses may keep a snapshot, for others to go on from.

A recurrent state cannot be cut back to fewer tokens, so a prefix is found only where a snapshot was taken.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from nvfp4_rl.engine.pages import digests_at

SCRATCH_SLOT = 0  # takes the writes of the rows that pad a CUDA graph's batch


class Snapshot(NamedTuple):
    slot: int
    digest: bytes  # of its tokens
    length: int  # of the tokens that a sequence can go on after
    absorbed: int  # those that its matrices have absorbed. The others are among its recent inputs


class Snapshots:
    def __init__(self, slots: int) -> None:
        self._empty = list(range(SCRATCH_SLOT + 1, slots + 1))
        self._kept: OrderedDict[bytes, Snapshot] = OrderedDict()  # by their digests, the least valuable first
        self._lengths: Counter[int] = Counter()

    @property
    def unused(self) -> int:
        return len(self._empty) + len(self._kept)

    def take(self) -> int:
        if self._empty:
            return self._empty.pop()
        _, snapshot = self._kept.popitem(last=False)
        self._lengths -= Counter([snapshot.length])
        return snapshot.slot

    def release(self, slot: int) -> None:
        self._empty.append(slot)

    def keep(self, slot: int, tokens: Sequence[int], absorbed: int) -> Snapshot:
        """Release a slot that holds the state after these tokens."""
        [digest] = digests_at(tokens, [len(tokens)])
        if digest in self._kept:
            self.release(slot)
        else:
            self._kept[digest] = Snapshot(slot, digest, len(tokens), absorbed)
            self._lengths[len(tokens)] += 1
        self._kept.move_to_end(digest)
        return self._kept[digest]

    def supersede(self, snapshot: Snapshot | None) -> None:
        """Its sequence has a later one, so let it go before those that an episode may be waiting to return to."""
        if snapshot and snapshot.digest in self._kept:
            self._kept.move_to_end(snapshot.digest, last=False)

    def find(self, tokens: Sequence[int]) -> Snapshot | None:
        """Return that of the longest beginning of `tokens`."""
        for digest in reversed(digests_at(tokens, sorted(each for each in self._lengths if each <= len(tokens)))):
            if digest in self._kept:
                self._kept.move_to_end(digest)
                return self._kept[digest]
        return None

    def forget(self) -> None:
        self._empty += [snapshot.slot for snapshot in self._kept.values()]
        self._kept.clear()
        self._lengths.clear()
