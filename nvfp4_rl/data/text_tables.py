"""Records from JSON, JSON Lines and CSV, as editors, spreadsheets and data frames save them."""

import ast
import csv
import io
import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from nvfp4_rl.data.columns import is_prompt_name
from nvfp4_rl.errors import UserError

logger = logging.getLogger(__name__)

type Record = tuple[str, dict[str, Any]]  # A place such as "line 3", and the fields found there.

_HEADER_SEARCH_LINES = 20
_MAX_LINE_CHARACTERS = 400 << 20  # a row may hold a program's tests, and a JSON document may be one line
_MAX_BLANK_LINES = 100_000  # in a row
_MAX_NESTING = 100  # deeper values would overflow the stack on their way to a reward
_VISIBLE = re.compile(r"\S")
_NESTED_CELL = re.compile(r"""\[?\s*\{\s*(["'])\w+\1\s*:""")
_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d.\s]*,\d+")


class AmbiguousNumber(str):
    """A cell such as 1,250 in a file with semicolons, where the comma may be a decimal point."""


class Padded(str):
    """A CSV file's cell without the white space around it, which `written` has."""

    written: str


class _WrittenFloat(float):
    """A float whose text has the file's digits: `3.10` stays that, and a long label is not rounded."""

    text: str

    def __str__(self) -> str:
        return self.text


def lines_of(chunks: Iterable[str]) -> Iterator[str]:
    """Split text into lines.

    Each ends in a newline, whatever the file has. Joined files have a byte-order mark at each seam.
    """
    blanks = 0
    for number, line in enumerate(_split(chunks), 1):
        blanks = 0 if line.strip() else blanks + 1
        if blanks > _MAX_BLANK_LINES:
            raise UserError(f"the {_MAX_BLANK_LINES:,} lines before line {number} are all blank.")
        yield line.removeprefix("\ufeff") + "\n"


def _split(chunks: Iterable[str]) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished: list[str] = []
    done = 0
    for chunk in chunks:
        *lines, rest = newlines.decode(chunk).split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished = []
        yield from lines
        done += len(lines)
        unfinished.append(rest)
        if sum(map(len, unfinished)) > _MAX_LINE_CHARACTERS:
            problem = f"line {done + 1} has over {_MAX_LINE_CHARACTERS >> 20} MiB"
            raise UserError(f"{problem}. Write one row a line, as JSON Lines does, or use Parquet.")
    yield from filter(None, ["".join(unfinished)])


def json_records(lines: Iterator[str]) -> Iterator[Record]:
    """Read one object a line, or one document that holds a list of objects."""
    values = _json_file(lines)
    opening = list(islice(values, 2))
    for line_number, value in chain(opening, values):
        if (items := _listed_records(value, is_alone=len(opening) == 1)) is None:
            yield _record(f"line {line_number}", value)
        else:
            yield from (_record(f"record {index}", item) for index, item in enumerate(items, 1))


def _json_file(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        is_document = line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ","))
        yield from _json_values(line + "".join(lines) if is_document else line, number)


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
            value, end = JSON.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}, column {error.colno}"
            raise UserError(f"{place} is not valid JSON: {error.msg.removesuffix(' at')}.") from error
        except RecursionError:
            raise UserError(f"line {line} is nested more than {_MAX_NESTING} levels deep.") from None
        except ValueError as error:
            raise UserError(f"the JSON that starts on line {line} cannot be read: {error}") from error
        yield line, value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        _refuse_repeated_names(name for name, _ in pairs)
    return fields


def _float(text: str) -> float:
    if str(number := float(text)) == text:
        return number
    written = _WrittenFloat(text)
    written.text = text
    return written


JSON = json.JSONDecoder(parse_float=_float, object_pairs_hook=_unique_keys)


def _refuse_repeated_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"the name '{name}' appears {count} times in one row.")


def _listed_records(value: Any, is_alone: bool) -> list[Any] | None:
    """Return the records of a list, or of a wrapper such as {"data": [...]}. A row may have such a column too."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if any(map(is_prompt_name, value)) or not (is_alone or len(value) == 1):
        return None
    wrappers = ("data", "rows", "records", "items", "examples", "problems", "questions")
    lists = [value[name] for name in wrappers if isinstance(value.get(name), list)]
    return lists[0] if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]) else None


def _record(place: str, value: Any) -> Record:
    if _nests_too_deeply(value):
        raise UserError(f"{place} is nested more than {_MAX_NESTING} levels deep.")
    if not isinstance(value, dict):
        raise UserError(f"{place} must be an object with named columns, not {value!r:.40}.")
    return place, value


def _nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_NESTING):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        if not (level := list(chain.from_iterable(containers))):
            return False
    return True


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
            named = ((name, text) for name, text in zip(header, cells, strict=False) if name)
            yield _record(place, {name: _cell(text, delimiter, place) for name, text in named})


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that has several cells and is no comment.

    A table of prompts alone has one cell, which is known by its name. `csv.Sniffer` fails on that, and on titles.
    """
    names_a_prompt = [
        index for index, line in enumerate(lines) if any(map(is_prompt_name, re.split(r'[,;\t|"]', line)))
    ]
    if len(names_a_prompt) == 1 and is_prompt_name(lines[names_a_prompt[0]].replace('"', "")):
        return names_a_prompt[0], ","
    for index, line in enumerate(lines):
        with suppress(csv.Error):
            widths = {mark: sum(map(bool, next(csv.reader([line.strip()], delimiter=mark)))) for mark in ",;\t|"}
            if max(widths.values()) > 1 and not line.startswith("# "):
                return index, max(widths, key=widths.__getitem__)
    raise UserError("there is no header with two or more names separated by commas, semicolons or tabs.")


def _csv_rows(lines: Iterator[str], delimiter: str, skipped: int) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(sys.maxsize)  # the default is 128 KiB, and a cell may hold a program's tests
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = skipped + 1
    try:
        for row in reader:
            if any(cells := list(map(_stripped, row))):
                yield f"line {start}", cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {start} is not valid CSV: {error}. Check its double quotes.") from error


def _stripped(text: str) -> str:
    if text == text.strip():
        return text
    cell = Padded(text.strip())
    cell.written = text
    return cell


def _cell(text: str, delimiter: str, place: str) -> Any:
    """Restore the lists and objects that an export wrote as JSON or as Python literals."""
    if delimiter == ";" and _DECIMAL_COMMA.fullmatch(text):
        return AmbiguousNumber(text)
    if not (_NESTED_CELL.match(text) and text.endswith(("]", "}"))):
        return text
    for parse in (JSON.decode, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise UserError(f"{place} has a cell that looks like JSON but is not: {text!r:.60}.")
