"""Reads Parquet in batches and folds repeated rows before they become Python objects.

DAPO-Math-17k stores each row 100 times, and building its nested values is most of the cost of reading it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from nvfp4_rl.data.text_tables import JSON
from nvfp4_rl.errors import UserError

BATCH_ROWS = 8192


def rows(file: Any, matters: Callable[[str], bool] | None) -> Iterator[tuple[str, dict[str, Any], int]]:
    """Yield each row's place, cells and number of copies. Copies agree in the columns that matter, if that is given."""
    try:
        reader = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        tables = map(pa.table, reader.iter_batches(BATCH_ROWS))
        if matters and (columns := list(filter(matters, _leaf_names(reader.schema_arrow)))):
            yield from _distinct_rows(tables, columns)
        else:
            for number, cells in enumerate((cells for table in tables for cells in _as_python(table)), 1):
                yield f"row {number}", cells, 1
    except (pa.ArrowException, UnicodeDecodeError, KeyError) as error:
        raise UserError(f"the file cannot be read as Parquet: {error}") from error


def _distinct_rows(tables: Iterator[pa.Table], columns: list[str]) -> Iterator[tuple[str, dict[str, Any], int]]:
    firsts: dict[bytes, tuple[str, dict[str, Any]]] = {}
    copies: Counter[bytes] = Counter()
    rows_before = 0
    for table in tables:
        keys = _keys(_flatten(table).select(columns).to_struct_array().combine_chunks()).to_pylist()
        new: dict[bytes, int] = {}
        for index, key in enumerate(keys):
            if key not in firsts:
                new.setdefault(key, index)
        new_rows = _as_python(table.take(pa.array(new.values(), pa.int64())))
        for (key, index), cells in zip(new.items(), new_rows, strict=True):
            firsts[key] = f"row {rows_before + index + 1}", cells
        copies.update(keys)
        rows_before += len(keys)
    for key, (place, cells) in firsts.items():
        yield place, cells, copies[key]


def _as_python(table: pa.Table) -> list[dict[str, Any]]:
    rows = table.to_pylist(maps_as_pydicts="strict")
    for field in table.schema:
        if "arrow.json" in str(field.type):
            for cells in rows:
                cells[field.name] = _with_json_decoded(cells[field.name], field.type)
    return rows


def _with_json_decoded(value: Any, kind: pa.DataType) -> Any:
    """Decode the JSON within a value.

    Arrow's JSON type comes as text. `datasets` stores a text that reads as a number, such as 007, without quotes.
    """
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return JSON.decode(value)
    elif pa.types.is_struct(kind):
        return {field.name: _with_json_decoded(value[field.name], field.type) for field in kind}
    elif pa.types.is_map(kind):
        return {name: _with_json_decoded(item, kind.item_type) for name, item in value.items()}
    elif isinstance(value, list):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    return value


def _leaf_names(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    """Yield the column names that `_flatten` gives."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaf_names(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def _flatten(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _keys(values: pa.Array) -> pa.Array:
    """Encode each value, however nested, as bytes that are equal only when the values are."""
    nothing = pa.scalar(b"", pa.large_binary())
    if pa.types.is_struct(values.type):
        body = pc.binary_join_element_wise(*map(_keys, values.flatten()), nothing)
    elif pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        lists = pa.LargeListArray.from_arrays(values.offsets.cast(pa.int64()), _keys(values.values))
        body = pc.binary_join(lists, nothing)
    elif pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type):
        body = values.cast(pa.large_binary())
    elif pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
        body = pa.array([repr(value).encode() for value in values.to_pylist()], pa.large_binary())
    else:
        body = values.cast(pa.large_string()).cast(pa.large_binary())
    # A length in front keeps ("ab", "c") apart from ("a", "bc").
    length = pc.binary_length(body).cast(pa.large_string()).cast(pa.large_binary())
    return pc.binary_join_element_wise(length, body, pa.scalar(b":", pa.large_binary())).fill_null(b"-")
