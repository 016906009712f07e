"""Answers to multiple-choice questions, such as "(C) 12"."""

import re
from typing import NamedTuple

from nvfp4_rl.envs.math.stated_value import is_hedged

_LETTER_FIRST = re.compile(
    r"""
    (?: (?i:option|choice|letter) \ )?
    (?: [(\[] \ ? ([A-J]) \ ? [)\]] [.:,]?
      | \(? ([a-e]) \) (?= \ [^(] | $ )
      | ([A-J]) (?: \ ? \) | \ ? [.:] (?=\ ) | $ | (?= \ (?: \(? [\d.]+ \)? | \\d?frac [^ ]* ) $ ) )
    ) (?P<value> .* )
    """,
    re.VERBOSE,
)
_LETTER_LAST = re.compile(r"(?P<value>.*[\d}%](?: [a-z]{2,})?),? \( ?(?:(?i:option|choice) )?([A-J]) ?\)")
# Another letter, a formula that goes on, or a verdict against the choice.
_NOT_ONE_CHOICE = re.compile(r"\b[A-HJ]\b|(?<!\w)\([a-e]\)|^[+*/^=]|^\\(?:cdot|times)|\b(?:wrong|incorrect)\b")


class Option(NamedTuple):
    letter: str
    value: str


def split_choice(text: str) -> Option:
    """Split a respelled answer into its letter and its value. Either may be empty."""
    bare = " ".join(re.sub(r"\*\*|\\(?:left|right)(?=[()])", " ", text).split()).strip(". ")
    if match := _LETTER_FIRST.fullmatch(bare) or _LETTER_LAST.fullmatch(bare):
        value = match["value"].strip()
        letter = next(group for group in match.groups() if group and group != match["value"])
        if not _NOT_ONE_CHOICE.search(value) and not is_hedged(value):
            return Option(letter.upper(), value)
    return Option("", text)
