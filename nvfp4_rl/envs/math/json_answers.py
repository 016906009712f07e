"""Answers that are given as a field of a JSON object."""

import json
import re
from contextlib import suppress

# Patterns, and not a parser: models leave LaTeX unescaped, and only the end of a response is looked at.
_STRING = r"""(?: "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' )"""
_FIELD = re.compile(
    rf"""
    ["'] (?: (?:final|correct) [_\ -]? )? (?:answer|ans|result|choice) ["'] \s*+ : \s*+
    ( {_STRING} | \[ [^][]*+ \] | [-+\w./]++ )
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_FIELD_AND_REST = re.compile(
    rf"{_FIELD.pattern} (?: {_STRING} | [][{{}},:\s\d.+-] | (?<=\d)e | true | false | null | none | or )*+",
    _FIELD.flags,
)
# To JSON, the \f of \frac and the \t of \times are control characters.
_UNESCAPED_COMMAND = re.compile(r"(?<!\\)\\(?:[bfrt][a-z]|neq?\b|not)")


def with_marked_fields(text: str) -> str:
    """Write an object's answer as a line "Answer: X", and drop the fields after it."""
    return _FIELD_AND_REST.sub(_marked, text)


def _marked(match: re.Match[str]) -> str:
    members, closing, after = match[0].rpartition("}")
    fields = list(_FIELD.finditer(members))
    if not closing or not fields:
        return match[0]
    best = max(map(_rank, fields))
    values = dict.fromkeys(_value(field[1]) for field in fields if _rank(field) == best)
    return f"\nAnswer: {' or '.join(values)}\n{after}"


def _rank(field: re.Match[str]) -> tuple[bool, bool]:
    name = field[0].partition(":")[0].lower()
    return "final" in name, "ans" in name


def _value(written: str) -> str:
    if written[0] == "[":
        strings = re.findall(_STRING, written, re.VERBOSE)
        return ", ".join(map(_value, strings)) if strings else written if "," in written else written[1:-1]
    if written[0] not in "\"'":
        return written
    if not _UNESCAPED_COMMAND.search(written):
        with suppress(ValueError):
            return json.loads(f'"{written[1:-1]}"', strict=False)
    return written[1:-1]
