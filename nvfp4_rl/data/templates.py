"""A tokenizer's chat template. Templates silently pass over what they do not know, so they are probed first."""

import datetime
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from nvfp4_rl.data.tool_calls import FORMATS, Format, as_arguments, granite_list
from nvfp4_rl.envs.problem import Message, Tools
from nvfp4_rl.errors import UserError

MARK = "\ue000mark\ue000"  # private-use characters, which no template writes

_PROBE = "probe_7f3a"  # plain, for where a template writes JSON
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE,
        "description": "-",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "-"}}},
    },
}
_PROBE_CALL = {"id": "call00000", "type": "function", "function": {"name": _PROBE, "arguments": {"x": 1}}}

# It hides transformers' function of that name. A function of ours cannot, since templates are given only plain data.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_codes.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_DATE_CODE = re.compile(r"%-?[a-zA-Z]")

type _Shape = tuple[tuple[str, bool], ...]  # each message's role, and whether it has tool calls


class Template:
    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any], today: datetime.date | None) -> None:
        self._tokenizer = tokenizer
        self._kwargs = dict(kwargs)
        self._today = today
        self._roles: dict[_Shape, list[str]] = {}

    def render(self, messages: Sequence[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        """Return the text that asks for the next reply. `variables` replace the run's own."""
        if tools and not self.shows_tools:
            raise UserError("the model's chat template has no place for tools. Describe them in the prompt.")
        shape = tuple((message.role, "tool_calls" in message.extra) for message in messages)
        if shape not in self._roles:
            self._roles[shape] = self._roles_that_show(shape)
        conversation = [
            _as_dict(message) | {"role": role} for message, role in zip(messages, self._roles[shape], strict=True)
        ]
        return self._apply(conversation, tools, variables)

    @cached_property
    def shows_tools(self) -> bool:
        return _PROBE in self._apply([{"role": "user", "content": "-"}], [_PROBE_TOOL])

    @cached_property
    def call_format(self) -> Format:
        """The format that reads back a tool call which the template has written."""
        question = {"role": "user", "content": MARK}
        text = self._apply([question, {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}], [_PROBE_TOOL])
        before, _, after = text.partition(MARK)
        for read in FORMATS:
            if [(call.name, call.arguments) for call in read(after, [_PROBE_TOOL])] == [(_PROBE, {"x": 1})]:
                return read
        if "<|tool_call|>" in before:  # Granite 3's only describes its calls
            return granite_list
        raise UserError(
            "the model writes tool calls in a format that is not supported. "
            "Describe the tools in the prompt, and read the calls from the reply's text."
        )

    def _roles_that_show(self, shape: _Shape) -> list[str]:
        """Return the roles to render the messages with.

        A developer's message is the system's, where the template knows only that role.
        """
        try:
            self._check_all_show(shape)
        except UserError:
            if all(role != "developer" for role, _ in shape):
                raise
            shape = tuple(("system" if role == "developer" else role, calls) for role, calls in shape)
            self._check_all_show(shape)
        return [role for role, _ in shape]

    def _check_all_show(self, shape: _Shape) -> None:
        conversation: list[dict[str, Any]] = []
        for number, (role, has_calls) in enumerate(shape):
            mark = f"{_PROBE}_{number}_"
            if has_calls:
                call = _PROBE_CALL | {"function": {"name": mark, "arguments": {"x": 1}}}
                conversation.append({"role": role, "content": "", "tool_calls": [call]})
            else:
                conversation.append({"role": role, "content": mark, "tool_call_id": _PROBE_CALL["id"], "name": "-"})
        text = self._apply(conversation)
        for number, (role, has_calls) in enumerate(shape):
            if f"{_PROBE}_{number}_" not in text:
                what = "the tool_calls" if has_calls else "the text"
                roles = ", ".join(role for role, _ in shape)
                raise UserError(f"the model's chat template would drop {what} of the {role} in a chat of {roles}.")

    def _apply(
        self, conversation: Sequence[Mapping[str, Any]], tools: Tools = (), variables: Mapping[str, Any] | None = None
    ) -> str:
        options = {"add_generation_prompt": True, "tokenize": False, **self._kwargs, **(variables or {})}
        if tools:
            options["tools"] = [dict(tool) for tool in tools]
        try:
            source = self._tokenizer.get_chat_template(self._kwargs.get("chat_template"), options.get("tools"))
            if self._today and "strftime_now" in source:
                codes = {code: self._today.strftime(code) for code in _DATE_CODE.findall(source)}
                options |= {"chat_template": _FIXED_CLOCK + source, "date_codes": codes}
            return self._tokenizer.apply_chat_template(conversation, **options)
        except Exception as error:  # a template is a program, and is given whatever an environment wrote
            roles = ", ".join(message["role"] for message in conversation)
            raise UserError(f"the model's chat template refuses a chat of {roles}: {error}") from None


def _as_dict(message: Message) -> dict[str, Any]:
    fields = message.as_dict()
    if isinstance(calls := fields.get("tool_calls"), list):
        fields["tool_calls"] = [_with_arguments_as_object(call) for call in calls]
    return fields


def _with_arguments_as_object(call: Any) -> Any:
    match call:
        case {"function": {"arguments": arguments} as function}:
            return {**call, "function": {**function, "arguments": as_arguments(arguments)}}
    return call
