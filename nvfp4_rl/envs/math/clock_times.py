"""Times of day, which math-verify would divide as ratios: 2:30 is not 1:15."""

import re
from math import gcd
from typing import NamedTuple

_TIME = re.compile(r"(\d{1,2})(?: ?: ?([0-5]\d))?(?: ?: ?([0-5]\d))?([ap]m)?")
_WITH_MINUTES = re.compile(r"(?<![\d.:])(?:[01]?\d|2[0-4])(?: ?: ?[0-5]\d){1,2}(?![\d:]|\.\d)(?:[ap]m)?")


class _Time(NamedTuple):
    hour: int
    minute: int
    second: int
    half: str | None

    @property
    def hour_of_day(self) -> int:
        return self.hour % 12 + 12 * (self.half == "pm") if self.half and self.hour <= 12 else self.hour


def same_time(value: str, expected: str) -> bool | None:
    """Compare two respelled values as times. Return None if that does not decide it."""
    ours, theirs = (_WITH_MINUTES.findall(text.replace(" :", ":").replace(": ", ":")) for text in (value, expected))
    first, second = _read(value), _read(expected)
    if first and second and (ours or theirs or first.half or second.half):
        if first[1:3] != second[1:3]:
            return False
        is_one_half_unsaid = not (first.half and second.half)
        return first.hour_of_day == second.hour_of_day or (is_one_half_unsaid and first.hour == second.hour)
    if ours and theirs:
        return None if sorted(map(_read_digits, ours)) == sorted(map(_read_digits, theirs)) else False
    return None if all(map(_may_be_ratio, ours + theirs)) else False


def _read(text: str) -> _Time | None:
    match = _TIME.fullmatch(text)
    return _Time(int(match[1]), int(match[2] or 0), int(match[3] or 0), match[4]) if match else None


def _read_digits(time: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", time)]


def _may_be_ratio(time: str) -> bool:
    """Whether a time could be a ratio. 3:10 is also a way to write 3/10, but nobody writes a ratio as 2:30 or 1:05."""
    return gcd(*_read_digits(time)) == 1 and not re.search(r"\b0|m", time)
