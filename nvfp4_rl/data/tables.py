"""Reads chosen columns of a Parquet, JSON, JSON Lines or CSV file. Nested fields have dotted names."""

import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from nvfp4_rl.data.text_tables import Record, csv_records, json_records, text_lines
from nvfp4_rl.errors import UserError

_TEXT_READERS = {".jsonl": json_records, ".ndjson": json_records, ".json": json_records}
_TEXT_READERS |= {".csv": csv_records, ".tsv": csv_records}
SUFFIXES = (".parquet", *_TEXT_READERS)

type ColumnChooser = Callable[[Sequence[str]], Sequence[str]]


class Row(NamedTuple):
    place: str  # Such as "line 3", for messages.
    cells: dict[str, Any]
    copies: int = 1


def format_of(path: PurePath) -> str | None:
    """Return the suffix that decides how a file is read, or None if it is not a data file."""
    name = path.name.lower()
    if name.endswith(".parquet"):
        return ".parquet"
    return next((suffix for suffix in _TEXT_READERS if name.removesuffix(".gz").endswith(suffix)), None)


def read_rows(path: Path, choose: ColumnChooser) -> Iterator[Row]:
    """Yield the columns that `choose` picks from the file's names. Errors do not name the file."""
    suffix = format_of(path)
    if suffix is None:
        raise UserError(f"the file's name must end in one of {', '.join(SUFFIXES)}.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise UserError("this is a Git LFS pointer, not the data. Run 'git lfs pull'.")
            file.seek(0)
            if suffix == ".parquet":
                from nvfp4_rl.data.parquet import distinct_rows  # pyarrow is slow to import.

                yield from (Row(*row) for row in distinct_rows(file, choose))
            else:
                yield from _select(_TEXT_READERS[suffix](text_lines(file)), choose)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"the file cannot be read: {error}.") from error


def _select(records: Iterator[Record], choose: ColumnChooser) -> Iterator[Row]:
    columns: Sequence[str] = ()
    for place, record in records:
        fields = _flatten(record)
        # The first record decides, so that a later one cannot fall back on another column unnoticed.
        columns = columns or choose(list(fields))
        yield Row(place, {column: _field(fields, column) for column in columns})


def _field(fields: dict[str, Any], column: str) -> Any:
    if column in fields:
        return fields[column]
    return next((value for name, value in fields.items() if name.casefold() == column.casefold()), None)


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            fields |= _flatten(value, f"{prefix}{name}.")
        else:
            fields[prefix + name] = value
    return fields
