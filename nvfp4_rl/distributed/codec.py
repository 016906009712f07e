"""Messages between ranks as bytes. Others may reach a cluster's ports, so reading one runs no code that it names.

A message holds plain data, arrays, tensors, the cells of a data set, exceptions, and this package's own value classes.
It is JSON, followed by the bytes of its arrays. All but JSON's scalars is written as `[tag, ...]`.
"""

import datetime as dt
import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import is_dataclass
from decimal import Decimal
from enum import Enum
from importlib import import_module
from pathlib import PosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import torch

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, Counter)}
_BASES: tuple[type, ...] = (str, int, float, bytes, tuple, list, dict)  # of our own classes
_OUR_MODULE = re.compile(r"nvfp4_rl(\.[a-z]\w*)+")
_LENGTH_BYTES = 8


def _zone(value: Any) -> Any:
    """Return a time zone's name if it has one, and else its offset."""
    return getattr(value.tzinfo, "key", None) or value.utcoffset()


def _tzinfo(zone: str | dt.timedelta | None) -> dt.tzinfo | None:
    if zone is None:
        return None
    return ZoneInfo(zone) if isinstance(zone, str) else dt.timezone(zone)


def _clock(value: Any) -> list[Any]:
    return [value.replace(tzinfo=None).isoformat(), _zone(value), value.fold]


def _from_clock(kind: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=_tzinfo(zone), fold=fold)


# By the class's name: how to take a value apart, and how to put it together.
_VALUES: dict[str, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "range": (lambda value: [value.start, value.stop, value.step], range),
    "bytearray": (lambda value: [bytes(value)], lambda content: bytearray(memoryview(content))),
    "Size": (lambda value: [list(value)], torch.Size),
    "Decimal": (lambda value: [str(value)], Decimal),
    "UUID": (lambda value: [str(value)], UUID),
    PosixPath.__name__: (lambda value: [str(value)], PosixPath),
    "date": (lambda value: [value.isoformat()], dt.date.fromisoformat),
    "time": (_clock, _from_clock(dt.time)),
    "datetime": (_clock, _from_clock(dt.datetime)),
    "timedelta": (lambda value: [value.days, value.seconds, value.microseconds], dt.timedelta),
    # Arrow gives these two for columns in nanoseconds.
    "Timestamp": (
        lambda value: [value.value, _zone(value)],
        lambda count, zone: import_module("pandas").Timestamp(count, tz=_tzinfo(zone)),
    ),
    "Timedelta": (lambda value: [value.value], lambda count: import_module("pandas").Timedelta(count)),
}


def encode(message: object) -> bytes:
    writer = _Writer()
    text = json.dumps(writer.write(message), ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
    return b"".join([len(text).to_bytes(_LENGTH_BYTES), text, writer.bulk])


def decode(content: bytes) -> Any:
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES])
    tree = json.loads(content[_LENGTH_BYTES:end].decode(errors="surrogatepass"))
    return _Reader(memoryview(content)[end:]).read(tree)


class _Writer:
    def __init__(self) -> None:
        self.bulk = bytearray()

    def write(self, value: Any) -> Any:
        kind = type(value)
        name = kind.__name__
        if kind in _SCALARS:
            return value
        if kind is list and set(map(type, value)) == {float}:  # log-probabilities, which would be slow as text
            return ["floats", self._store(np.array(value).tobytes())]
        if kind is _SEQUENCES.get(name):
            return [name, self._each(value)]
        if kind is _MAPPINGS.get(name):
            return [name, self._each(value.keys()), self._each(value.values())]
        if kind is bytes:
            return ["bytes", self._store(value)]
        if isinstance(value, np.ndarray | np.generic) and _is_numeric(value.dtype):
            shape = value.shape if isinstance(value, np.ndarray) else None
            return ["array", value.dtype.str, shape, self._store(value.tobytes())]
        if isinstance(value, torch.Tensor):  # as bytes, since NumPy has no BF16
            flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten()).view(torch.uint8)
            return ["tensor", str(value.dtype).removeprefix("torch."), value.shape, self._store(flat.numpy().tobytes())]
        if isinstance(value, Exception) or _is_our_value(kind):
            return ["object", kind.__module__, kind.__qualname__, *self._each(_taken_apart(value))]
        if name in _VALUES:
            return [name, *self._each(_VALUES[name][0](value))]
        raise TypeError(f"a {kind.__module__}.{kind.__qualname__} cannot be sent to another rank.")

    def _each(self, values: Any) -> list[Any]:
        return list(values) if _SCALARS.issuperset(map(type, values)) else list(map(self.write, values))

    def _store(self, content: bytes) -> tuple[int, int]:
        self.bulk += content
        return len(self.bulk) - len(content), len(self.bulk)


class _Reader:
    def __init__(self, bulk: memoryview) -> None:
        self._bulk = bulk

    def read(self, node: Any) -> Any:
        match node:
            case ["array", dtype, shape, [start, end]] if _is_numeric(np.dtype(dtype)):
                array = np.frombuffer(self._bulk[start:end], dtype)
                return array[0] if shape is None else array.reshape(shape).copy()
            case [tag, items] if tag in _SEQUENCES:
                return _SEQUENCES[tag](self._each(items))
            case [tag, keys, values] if tag in _MAPPINGS:
                return _MAPPINGS[tag](dict(zip(self._each(keys), self._each(values), strict=True)))
            case ["floats", [start, end]]:
                return np.frombuffer(self._bulk[start:end]).tolist()
            case ["bytes", [start, end]]:
                return bytes(self._bulk[start:end])
            case ["tensor", dtype, shape, [start, end]]:
                tensor = torch.empty(shape, dtype=vars(torch)[dtype])
                tensor.view(-1).view(torch.uint8).numpy()[:] = self._bulk[start:end]
                return tensor
            case ["object", module, name, content, attributes]:
                return _put_together(_class(module, name), self.read(content), self.read(attributes))
            case [tag, *parts] if tag in _VALUES:
                return _VALUES[tag][1](*self._each(parts))
            case None | int() | float() | str():
                return node
        raise ValueError(f"a message from another rank holds {node!r:.60}, which no rank sends.")

    def _each(self, nodes: list[Any]) -> list[Any]:
        return nodes if _SCALARS.issuperset(map(type, nodes)) else list(map(self.read, nodes))


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmM"  # an array of objects would be one of pointers


def _is_our_value(kind: type) -> bool:
    is_value = is_dataclass(kind) or issubclass(kind, (Exception, Enum, *_BASES))
    return is_value and bool(_OUR_MODULE.fullmatch(kind.__module__))


def _class(module: str, name: str) -> type:
    """Only our own modules are imported for it."""
    home = import_module(module) if _OUR_MODULE.fullmatch(module) else sys.modules.get(module)
    kind = vars(home).get(name) if home else None
    if isinstance(kind, type) and (issubclass(kind, Exception) or _is_our_value(kind)):
        return kind
    raise ValueError(f"a message from another rank names {module}.{name}, which no rank sends.")


def _base(kind: type) -> Any:
    return next((base for base in _BASES if issubclass(kind, base)), object)


def _taken_apart(value: Any) -> list[Any]:
    """Return what the built-in base class holds, and the attributes."""
    if isinstance(value, Enum):
        return [value.name, {}]
    state = object.__getstate__(value) or {}
    attributes = (state[0] or {}) | state[1] if isinstance(state, tuple) else state  # the second has the slots
    if isinstance(value, Exception):
        return [value.args, attributes]
    if (base := _base(type(value))) is object:
        return [None, attributes]
    return [base(value) if base in (list, dict) else base(base.__getnewargs__(value)[0]), attributes]


def _put_together(kind: Any, content: Any, attributes: dict[str, Any]) -> Any:
    """No `__init__` of ours or of a library's runs."""
    if issubclass(kind, Enum):
        return kind[content]
    if issubclass(kind, Exception):
        built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        value = built_in.__new__(kind, *content)
        value.args = content
    elif (base := _base(kind)) is object:
        value = object.__new__(kind)
    else:
        value = base.__new__(kind, content)
        if base in (list, dict):
            base.__init__(value, content)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value
