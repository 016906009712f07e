"""The calls and results of earlier turns: from the form that OpenAI's clients send to the one that a template takes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any

from nvfp4_rl.data.arguments import as_arguments
from nvfp4_rl.data.tool_calls import Functions
from nvfp4_rl.envs.problem import Message, Reply


@dataclass(frozen=True)
class Spelling:
    """How a template wants calls."""

    id_of: Callable[[str, int, str], str]
    arguments_as_text: bool = False
    needs_no_content: bool = False  # it shows calls only where the content is None
    one_in_a_message: bool = False
    alternates: bool = False  # it shows only a message's first call, and takes each result for the last call's
    write: Callable[[Functions], str] | None = None  # if it shows them only as a part of the content


def as_call(name: str, arguments: Any, id_: str = "") -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls_of(message: Message) -> list[Any]:
    calls = message.extra.get("tool_calls")
    return list(calls) if isinstance(calls, list | tuple) else [calls] if calls else []


def message_of(reply: Reply) -> Message:
    """Return a reply as a client sends it back."""
    calls = [as_call(call.name, call.arguments, call.id) for call in reply.tool_calls if not call.error]
    extra = {"reasoning_content": reply.reasoning, "tool_calls": calls}
    return Message("assistant", reply.content, {name: value for name, value in extra.items() if value})


def spelled(messages: Sequence[Message], spelling: Spelling) -> list[Message]:
    """Give each call an id and arguments that the template takes, and each result its call's id and name."""
    numbers = count()
    result: list[Message] = []
    answered: dict[int, Mapping[str, Any]] = {}  # the call, by the place of its result
    deferred: dict[int, Message] = {}  # likewise, with its message
    for place, message in enumerate(messages):
        if message.role == "tool":
            result += [deferred[place]] if place in deferred else []
            result.append(_result(message, answered.get(place), spelling, numbers))
        elif given := calls_of(message):
            calls = [_call(call, spelling, next(numbers)) for call in given]
            following = takewhile(lambda later: messages[later].role == "tool", range(place + 1, len(messages)))
            pairs = _pairs(given, {later: messages[later].extra.get("tool_call_id") for later in following})
            answered = {later: calls[number] for later, number in pairs.items()}
            said = _with_calls(message, calls, spelling)
            deferred = {later: said[number] for later, number in pairs.items()} if spelling.alternates else {}
            result += [each for number, each in enumerate(said) if not deferred or number not in pairs.values()]
        elif "tool_calls" in message.extra:  # templates test for the key's presence
            result.append(_without_calls(message))
        else:
            result.append(message)
    return result


def _call(call: Any, spelling: Spelling, number: int) -> dict[str, Any]:
    fields = call if isinstance(call, Mapping) else {}
    function = fields.get("function", {name: fields[name] for name in ("name", "arguments") if name in fields})
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a function with a name, not {call!r:.100}")
    arguments = function.get("arguments") or {}
    if not spelling.arguments_as_text:
        arguments = as_arguments(arguments)
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    id_ = spelling.id_of(function["name"], number, str(fields.get("id") or ""))
    return {"type": "function", **fields, "id": id_, "function": {**function, "arguments": arguments}}


def _pairs(calls: Sequence[Mapping[str, Any]], ids: Mapping[int, Any]) -> dict[int, int]:
    """Return the number of the call for the place of each result. Those whose ids name no call go by their order."""
    waiting: dict[str, list[int]] = {}
    for number, call in enumerate(calls):
        waiting.setdefault(str(call.get("id")), []).append(number)
    pairs = {place: waiting[str(id_)].pop(0) for place, id_ in ids.items() if waiting.get(str(id_))}
    left = sorted(number for numbers in waiting.values() for number in numbers)
    return pairs | dict(zip((place for place in ids if place not in pairs), left, strict=False))


def _result(message: Message, call: Mapping[str, Any] | None, spelling: Spelling, numbers: Iterator[int]) -> Message:
    extra = dict(message.extra)
    if call:
        extra |= {"tool_call_id": call["id"], "name": extra.get("name") or call["function"]["name"]}
    else:
        given = str(extra.get("tool_call_id") or "")
        extra["tool_call_id"] = spelling.id_of(str(extra.get("name") or ""), next(numbers), given)
    return replace(message, extra=extra)


def _with_calls(message: Message, calls: list[dict[str, Any]], spelling: Spelling) -> list[Message]:
    if spelling.write:
        text = message.content + spelling.write([call["function"] for call in calls])
        return [replace(_without_calls(message), content=text)]
    first, *others = [[call] for call in calls] if spelling.one_in_a_message or spelling.alternates else [calls]
    return [
        replace(message, extra={**message.extra, "tool_calls": first}),
        *(Message(message.role, "", {"tool_calls": each}) for each in others),
    ]


def _without_calls(message: Message) -> Message:
    return replace(message, extra={name: value for name, value in message.extra.items() if name != "tool_calls"})
