"""The values in a tool call. They are what the policy wrote, or else `Unreadable`."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from nvfp4_rl.envs.problem import Tools

_DEEPEST = 64  # deeper values would overflow the stack of whatever copies them
_KINDS = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Data sets also have Python's names.
_KINDS_BY_NAME = {name: kind for type_, kind in _KINDS.items() for name in (kind, type_.__name__)}
_KINDS_BY_KEYWORD = {"properties": "object", "items": "array"}


class Unreadable(ValueError):
    """Says why, for the policy to hear."""


def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise Unreadable(f"it has {name!r:.60} twice")
        fields[name] = value
    return fields


_JSON = json.JSONDecoder(strict=False, object_pairs_hook=as_object)  # models put real line breaks into code


def json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the value that begins at `start`, and where it ends."""
    try:
        value, end = _JSON.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not valid JSON: {error.msg} at character {error.pos - start}") from None
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not valid JSON: {error}") from None
    return _sendable(value), end


def as_arguments(value: Any) -> Any:
    """Decode a call's arguments, if they are JSON text as in OpenAI's form."""
    if isinstance(value, str):
        with suppress(Unreadable):
            return _whole_json(value.strip() or "{}")
    return value


def typed(text: str, tools: Tools, function: str, parameter: str) -> Any:
    """Return the value of a parameter that is written without quotes, so that only its schema says if it is text."""
    schemas = list(_schemas_of(tools, function, parameter))
    kinds = {kind for schema in schemas for kind in _kinds_of(schema)} or set(_KINDS.values())
    if kinds == {"string"} or any(text in _choices_of(schema) for schema in schemas):
        return text
    try:
        value = _literal(text.strip())
    except Unreadable:
        if "string" in kinds:
            return text
        raise Unreadable(f"its {parameter!r:.60} is no {' or '.join(sorted(kinds))}") from None
    if "string" not in kinds:
        return value
    kind = _KINDS[type(value)]
    is_allowed = kind in kinds or (kind == "integer" and "number" in kinds)
    loses_nothing = kind in ("array", "object") or text in (json.dumps(value), str(value))  # as 3.10 would
    return value if kind != "string" and is_allowed and loses_nothing else text


def _whole_json(text: str) -> Any:
    value, end = json_at(text, 0)
    if end < len(text):
        raise Unreadable("it has more than one value")
    return value


def _literal(text: str) -> Any:
    """Read JSON, or Python's spelling, which Qwen3-Coder's template writes."""
    with suppress(Unreadable):
        return _whole_json(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval")
        value = ast.literal_eval(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Dict):
                as_object([(ast.dump(key), None) for key in node.keys if key])
        if (decoded := _whole_json(json.dumps(value))) == value:  # not so for a tuple, or a number as a key
            return decoded
    except (ValueError, TypeError, SyntaxError, ArithmeticError, MemoryError, RecursionError):
        pass
    raise Unreadable("it is no value")


def _sendable(value: Any) -> Any:
    """Refuse what Python reads, but cannot pass on as JSON."""
    level = [value]
    for _ in range(_DEEPEST):
        containers = [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]
        if not (level := [item for container in containers for item in container]):
            break
    else:
        raise Unreadable(f"it is nested more than {_DEEPEST} deep")
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise Unreadable("it has half a character, or a number that is not finite") from None
    return value


def _schemas_of(tools: Tools, function: str, parameter: str) -> Iterator[Mapping[str, Any]]:
    for tool in tools:
        described = tool.get("function", tool)
        if isinstance(described, Mapping) and described.get("name") == function:
            root = described.get("parameters")
            objects = list(_branches(root, root))
            named = [schema for each in objects if (schema := _at(each, ["properties", parameter])) is not None]
            for schema in named or [each.get("additionalProperties") for each in objects]:
                yield from _branches(schema, root)


def _branches(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """Yield a schema, and all that it refers to or is composed of."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema.get(keyword))
        if isinstance(pointer := schema.get("$ref"), str) and pointer.startswith("#"):
            waiting.append(_at(root, [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]))


def _at(value: Any, path: list[str]) -> Any:
    for step in path:
        items = value if isinstance(value, Mapping) else {str(place): item for place, item in enumerate(_listed(value))}
        value = items.get(step)
    return value


def _kinds_of(schema: Mapping[str, Any]) -> set[str]:
    names = _listed(schema.get("type")) or [schema.get("type")]
    kinds = {_KINDS_BY_NAME.get(str(name).lower()) for name in names if name}
    kinds |= {_KINDS.get(type(choice)) for choice in _choices_of(schema)}
    kinds |= {kind for keyword, kind in _KINDS_BY_KEYWORD.items() if keyword in schema and not schema.get("type")}
    if kinds and schema.get("nullable"):
        kinds.add("null")
    return {kind for kind in kinds if kind}


def _choices_of(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []
