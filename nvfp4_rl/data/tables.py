"""Reads the rows of a Parquet, JSON, JSON Lines or CSV file."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from nvfp4_rl.data.text_tables import csv_records, json_records, lines_of
from nvfp4_rl.errors import UserError
from nvfp4_rl.text import decoded_chunks

_TEXT_READERS = {".jsonl": json_records, ".ndjson": json_records, ".json": json_records}
_TEXT_READERS |= {".csv": csv_records, ".tsv": csv_records}
SUFFIXES = (".parquet", *_TEXT_READERS)

_CHUNK_BYTES = 1 << 20
_MAX_EXPANSION = 300  # of a gzipped file, beyond its first bytes
_ALWAYS_READ_BYTES = 64 << 20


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


def is_spreadsheet(path: PurePath) -> bool:
    return format_of(path) in (".csv", ".tsv")


def read_rows(path: Path, matters: Callable[[str], bool] | None = None) -> Iterator[Row]:
    """Yield a table's rows.

    Errors do not name the file. Rows that agree in every column that `matters` may come as one, with a count.
    """
    suffix = format_of(path)
    if suffix is None:
        raise UserError(f"the file's name must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        from nvfp4_rl.data import parquet  # pyarrow is slow to import.

        with _opened(path) as file:
            yield from (Row(*row) for row in parquet.rows(file, matters))
    else:
        yield from (Row(*record) for record in _TEXT_READERS[suffix](lines_of(decoded_chunks(_chunks(path)))))


def read_text(path: Path) -> str:
    return "".join(decoded_chunks(_chunks(path)))


def _chunks(path: Path) -> Iterator[bytes]:
    with _opened(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            packed = getattr(file, "fileobj", file)
            if file.tell() > max(_MAX_EXPANSION * packed.tell(), _ALWAYS_READ_BYTES):
                raise UserError(f"it unpacks to over {_MAX_EXPANSION} times its size, which no data set does.")
            yield chunk


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise UserError("this is a Git LFS pointer, not the data. Run 'git lfs pull'.")
            file.seek(0)
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"the file cannot be read: {error}.") from error
