"""From pydantic's list of errors to one message for a person."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from nvfp4_rl.config.data import Source
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import Key, did_you_mean, dotted

_LEFT_OUT: dict[Key, str] = {
    ("parallel", "tensor"): (
        "tensor parallelism is not supported: it changes the order of sums and the per-token scales, so "
        "sampler and trainer could not agree. Use parallel.expert or parallel.pipeline."
    ),
}


def explain(error: ValidationError, within: Key = ()) -> tuple[Key, str]:
    """Return the key and the problem to report. A misspelt key comes before the missing one that it causes."""
    first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    key = (*within, *first["loc"])
    value = first["input"]
    match first["type"]:
        case "extra_forbidden":
            return key, _LEFT_OUT.get(key) or f"unknown key.{_nearest_key(key)}"
        case "missing":
            return key, "this key is required."
        case "value_error":
            return key, f"{first['ctx']['error']}."
        case "model_type":
            return key, f"expected a mapping of keys to values, not {value!r}."
        case "literal_error":
            expected = first["ctx"]["expected"]
            return (key, f"expected {expected}, not {value!r}.{did_you_mean(str(value), re.findall(r'\w+', expected))}")
    return key, f"{first['msg'].removeprefix('Input ').split(', unable')[0]}, not {value!r}."


def keys_of(section: type[BaseModel], prefix: Key = ()) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        yield (*prefix, name)
        for inner in sections_in(field.annotation):
            yield from keys_of(inner, (*prefix, name))


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def _nearest_key(key: Key) -> str:
    *parent, name = (part for part in key if isinstance(part, str))
    if len(parent) == 3 and parent[0] == "data":
        return did_you_mean(name, Source.model_fields) or f" A set's keys are {', '.join(Source.model_fields)}."
    valid = [("extends",), *keys_of(Recipe)]
    siblings = [str(other[-1]) for other in valid if list(other[:-1]) == parent]
    elsewhere = sorted((other for other in valid if other[-1] == name.split(".")[-1]), key=len)
    if "." in name and tuple(name.split(".")) in valid:
        return " In a file, keys are nested: dots are for the command line."
    if elsewhere:
        return f" Did you mean '{dotted(elsewhere[0])}'?"
    return did_you_mean(name, siblings) or f" The keys here are {', '.join(siblings)}."
