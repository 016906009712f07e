"""Reading tool calls out of a reply, in the formats that models write them in."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from nvfp4_rl.envs.problem import ToolCall, Tools

type Format = Callable[[str, Tools], Iterator[ToolCall]]

_JSON = json.JSONDecoder(strict=False)  # models put real line breaks into code
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def tagged_json(text: str, _: Tools) -> Iterator[ToolCall]:
    """Parse Qwen's calls: `<tool_call>{"name": ..., "arguments": ...}</tool_call>` for each."""
    return _json_after("<tool_call>", text)


def granite_list(text: str, _: Tools) -> Iterator[ToolCall]:
    """Parse Granite 3.1's calls. Its template asks for one tag, and the model writes another."""
    return _json_after("<tool_call>", text.replace("<|tool_call|>", "<tool_call>"))


def mistral_list(text: str, _: Tools) -> Iterator[ToolCall]:
    return _json_after("[TOOL_CALLS]", text)


def tagged_parameters(text: str, tools: Tools) -> Iterator[ToolCall]:
    """Parse Qwen3-Coder's calls. Values have no quotes, so only the schema says which of them are text."""
    properties = {
        function.get("name"): (function.get("parameters") or {}).get("properties") or {}
        for function in (tool.get("function", tool) for tool in tools)
    }
    for block in text.split("<tool_call>")[1:]:
        if not (function := _FUNCTION.search(block)):
            yield _unreadable("it has no <function=NAME>...</function>")
            continue
        schemas = properties.get(function[1], {})
        arguments = {name: _typed(value, schemas.get(name, {})) for name, value in _PARAMETER.findall(function[2])}
        yield ToolCall(function[1], arguments)


FORMATS: tuple[Format, ...] = (tagged_json, tagged_parameters, granite_list, mistral_list)


def _json_after(mark: str, text: str) -> Iterator[ToolCall]:
    while mark in text:
        text = text.partition(mark)[2].lstrip()
        try:
            value, end = _JSON.raw_decode(text)
        except (ValueError, RecursionError) as error:
            yield _unreadable(f"it is not valid JSON: {error}")
            continue
        text = text[end:]
        yield from map(_call_from, value if isinstance(value, list) else [value])


def _call_from(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return _unreadable("it needs a 'name' and 'arguments'")
    arguments = as_arguments(value.get("arguments", {}))
    if not isinstance(arguments, dict):
        return _unreadable("its 'arguments' must be an object")
    return ToolCall(value["name"], arguments)


def as_arguments(value: Any) -> Any:
    """Decode a call's arguments. OpenAI's form has them as JSON text, and chat templates want the object."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return _JSON.decode(value)
    return value


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    kinds = schema.get("type", "string" if "anyOf" not in schema else ())
    if "string" in kinds:
        return text
    spelled_for_json = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    return as_arguments(spelled_for_json)


def _unreadable(cause: str) -> ToolCall:
    return ToolCall("", {}, error=f"The tool call cannot be read: {cause}.")
