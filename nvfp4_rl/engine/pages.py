"""The pages of the KV cache: who uses each, and which tokens it holds. No tensors here.

A page that nobody uses keeps its content until it is needed, so a later sequence with the same beginning finds it.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple

from nvfp4_rl.families.mixers import PAGE

SCRATCH_PAGE = 0  # takes the writes of the rows that pad a CUDA graph's batch

type _Prefix = tuple[bytes, tuple[int, ...]]  # a digest of all earlier pages' tokens, and this page's


class Match(NamedTuple):
    length: int  # of the beginning that need not be computed
    whole: list[int]  # pages to share
    partial: int | None  # one to copy, since its user may go on writing to it

    def cut_to(self, length: int) -> "Match":
        pages = [*self.whole, self.partial]
        return Match(length, self.whole[: length // PAGE], pages[length // PAGE] if length % PAGE else None)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self._users = [0] * (count + 1)
        self._unused = OrderedDict.fromkeys(range(SCRATCH_PAGE + 1, count + 1))  # the least valuable first
        self._by_prefix: dict[_Prefix, int] = {}
        self._prefixes: dict[int, list[_Prefix]] = {}

    @property
    def unused(self) -> int:
        return len(self._unused)

    def unused_among(self, pages: Sequence[int]) -> int:
        return sum(page in self._unused for page in pages)

    def take(self) -> int:
        page, _ = self._unused.popitem(last=False)
        for prefix in self._prefixes.pop(page, []):
            del self._by_prefix[prefix]
        self._users[page] = 1
        return page

    def continuing(self, match: Match, copies: dict[int, int]) -> list[int]:
        """Return the pages of a sequence that begins with `match`, and add its partial one to `copies`."""
        for page in _without_scratch(match.whole):
            self._unused.pop(page, None)
            self._users[page] += 1
        if match.partial is None:
            return list(match.whole)
        copies[own := self.take()] = match.partial
        return [*match.whole, own]

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's end is given up before its beginning, without which nobody could find it."""
        for page in reversed(_without_scratch(pages)):
            self._users[page] -= 1
            if not self._users[page]:
                self._unused[page] = None
                self._unused.move_to_end(page, last=page in self._prefixes)

    def remember(self, tokens: Sequence[int], pages: Sequence[int]) -> None:
        """Note that `pages` begin with these tokens."""
        for page, prefix in zip(pages, _prefixes_of(tokens), strict=False):
            if page != SCRATCH_PAGE and prefix not in self._by_prefix:
                self._by_prefix[prefix] = page
                self._prefixes.setdefault(page, []).append(prefix)

    def find(self, tokens: Sequence[int]) -> Match:
        """Return the longest beginning of `tokens` that ends with a whole page, or where remembered tokens did."""
        whole: list[int] = []
        for page, size in self.each_of(tokens):
            if page is None or size < PAGE:
                return Match(len(whole) * PAGE + size, whole, page)
            whole.append(page)
        return Match(len(whole) * PAGE, whole, None)

    def each_of(self, tokens: Sequence[int]) -> Iterator[tuple[int | None, int]]:
        """For each page's worth of `tokens`, yield the page that has most of them, and how many."""
        for earlier, own in _prefixes_of(tokens):
            size = next((size for size in range(len(own), 0, -1) if (earlier, own[:size]) in self._by_prefix), 0)
            yield self._by_prefix.get((earlier, own[:size])), size

    def forget(self) -> None:
        self._by_prefix.clear()
        self._prefixes.clear()


def digests_at(tokens: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
    """Return those of the beginnings of `tokens` that have these ascending lengths."""
    earlier, digests = sha256(), []
    for start, end in pairwise([0, *lengths]):
        earlier.update(array("i", tokens[start:end]))
        digests.append(earlier.digest())
    return digests


def _without_scratch(pages: Sequence[int]) -> list[int]:
    return [page for page in pages if page != SCRATCH_PAGE]


def _prefixes_of(tokens: Sequence[int]) -> Iterator[_Prefix]:
    earlier = sha256()
    for start in range(0, len(tokens), PAGE):
        own = tuple(tokens[start : start + PAGE])
        yield earlier.digest(), own
        earlier.update(array("i", own))
