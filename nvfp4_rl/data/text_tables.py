"""Records from JSON, JSON Lines and CSV, as editors, spreadsheets and data frames save them."""

import ast
import codecs
import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from nvfp4_rl.errors import UserError

logger = logging.getLogger(__name__)

type Record = tuple[str, dict[str, Any]]  # A place such as "line 3", and the fields found there.

_HEADER_SEARCH_LINES = 20
_VISIBLE = re.compile(r"\S")
_UNDECODABLE = re.compile("[\0\udc80-\udcff]")
_NESTED_CELL = re.compile(r"""\[?\s*\{\s*(["'])\w+\1\s*:""")
_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d.\s]*,\d+")


class AmbiguousNumber(str):
    """A cell such as 1,250 in a file with semicolons, where the comma may be a decimal point."""


def text_lines(file: Any) -> Iterator[str]:
    """Decode a binary file, without byte-order marks and with every line ending as a newline."""
    is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    with io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8", errors="surrogateescape") as text:
        try:
            for number, line in enumerate(text, 1):
                if _UNDECODABLE.search(line):
                    raise UserError(f"line {number} has bytes that are not UTF-8 text. Save it as UTF-8.")
                yield line.removeprefix("\ufeff")  # Joined files have a mark at each seam.
        except UnicodeDecodeError as error:
            raise UserError(f"the file is not valid UTF-16: {error.reason}.") from error


def json_records(lines: Iterator[str]) -> Iterator[Record]:
    """Read one object a line, or one document that holds a list of objects."""
    for number, line in enumerate(lines, 1):
        is_document = line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ","))
        for line_number, value in _json_values(line + "".join(lines) if is_document else line, number):
            if (items := _listed_records(value)) is None:
                yield _record(f"line {line_number}", value)
            else:
                yield from (_record(f"record {index}", item) for index, item in enumerate(items, 1))


def _json_values(text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Yield each value in the text with the line that it starts on."""
    text = text.rstrip()
    line = first_line
    previous_start = 0
    end = 0
    while start := _VISIBLE.search(text, end):
        line += text.count("\n", previous_start, start.start())
        previous_start = start.start()
        try:
            value, end = _JSON.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}, column {error.colno}"
            raise UserError(f"{place} is not valid JSON: {error.msg.removesuffix(' at')}.") from error
        except (UserError, RecursionError) as error:
            raise UserError(f"the JSON that starts on line {line} cannot be read: {error}") from error
        yield line, value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        _refuse_repeated_names(name for name, _ in pairs)
    return fields


# Numbers keep their digits, since a float would round a long label.
_JSON = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=_unique_keys)


def _refuse_repeated_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"the name '{name}' appears {count} times in one row.")


def _listed_records(value: Any) -> list[Any] | None:
    """Return the records of a list, or of a wrapper such as {"data": [...]}."""
    if isinstance(value, dict):
        wrappers = ("data", "rows", "records", "items", "examples", "problems", "questions")
        lists = [value[name] for name in wrappers if isinstance(value.get(name), list)]
        return lists[0] if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]) else None
    return value if isinstance(value, list) else None


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{place} must be an object with a prompt and an answer, not {value!r:.40}.")
    return place, value


def csv_records(lines: Iterator[str]) -> Iterator[Record]:
    """Read a table with a header, separated by commas, semicolons, tabs or bars."""
    opening = list(islice(lines, _HEADER_SEARCH_LINES))
    if not "".join(opening).strip():
        return
    skipped, delimiter = _find_header(opening)
    if title := "".join(opening[:skipped]).strip(f"{delimiter} \n"):
        logger.warning("Skipped the text above the header: %.80r", title)
    rows = _csv_rows(chain(opening[skipped:], lines), delimiter, skipped)
    _, header = next(rows)
    _refuse_repeated_names(header)
    width = max(index for index, name in enumerate(header, 1) if name)
    for place, cells in rows:
        if len(cells) < width or any(cells[len(header) :]):
            raise UserError(
                f"{place} has {len(cells)} cells, but the header has {width}. "
                f"Text that contains {delimiter!r} or a line break must be in double quotes."
            )
        if cells == header:
            logger.warning("Skipped a repeat of the header on %s.", place)
        else:
            yield (place, {name: _cell(text, delimiter, place) for name, text in zip(header, cells, strict=False)})


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that has several cells and is no comment."""
    for index, line in enumerate(lines):
        with suppress(csv.Error):
            widths = {mark: sum(map(bool, next(csv.reader([line.strip()], delimiter=mark)))) for mark in ",;\t|"}
            if max(widths.values()) > 1 and not line.startswith("# "):
                return index, max(widths, key=widths.__getitem__)
    raise UserError("there is no header with two or more names separated by commas, semicolons or tabs.")


def _csv_rows(lines: Iterator[str], delimiter: str, skipped: int) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = skipped + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield f"line {start}", cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {start} is not valid CSV: {error}. Check its double quotes.") from error


def _cell(text: str, delimiter: str, place: str) -> Any:
    """Restore the lists and objects that an export wrote as JSON or as Python literals."""
    if delimiter == ";" and _DECIMAL_COMMA.fullmatch(text):
        return AmbiguousNumber(text)
    if not (_NESTED_CELL.match(text) and text.endswith(("]", "}"))):
        return text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    raise UserError(f"{place} has a cell that looks like JSON but is not: {text!r:.60}.")
