"""A tokenizer's chat template. Templates silently pass over what they do not know, so they are probed first."""

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any
from uuid import uuid4

from nvfp4_rl.data.history import Spelling, as_call, calls_of, spelled
from nvfp4_rl.data.tool_calls import FORMATS, GRANITE, Format
from nvfp4_rl.envs.problem import Message, ToolCall, Tools
from nvfp4_rl.errors import UserError


def new_mark() -> str:
    """Return a text that nobody can type, and that stays as it is where a template writes JSON."""
    return f"mark{uuid4().hex}"


MARK = new_mark()

_PROBE = "probe_7f3a"
_NUMBERED_PROBE = re.compile(rf"{_PROBE}_(\d+)_")
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE,
        "description": "-",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "-"}}},
    },
}
_MOST_SHAPES = 1024  # that are remembered
_MOST_ROLES = 12  # that an error lists

# It hides transformers' function of that name. A function of ours cannot, since templates are given only plain data.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_codes.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_DATE_CODE = re.compile(r"%-?[a-zA-Z]")
_WITH_NULLS = "{% set messages = messages_with_nulls %}\n"  # transformers drops a message's keys that are None

type _Shape = tuple[tuple[str, bool], ...]  # each message's role, and whether it has tool calls

# What transformers would take for its own options, and a data file or a client must not decide.
_NO_VARIABLES = {"chat_template", "messages", "conversation", "tools", "tokenize", "continue_final_message"}
_NO_VARIABLES |= {"add_generation_prompt", "return_assistant_tokens_mask", "return_dict"}


def check_template_variables(variables: Mapping[str, Any]) -> None:
    if options := sorted(variables.keys() & _NO_VARIABLES):
        raise UserError(f"'chat_template_kwargs' has '{options[0]}', which is no variable of a template.")


class Template:
    def __init__(
        self,
        tokenizer: Any,
        kwargs: Mapping[str, Any],
        today: datetime.date | None,
        escaped: Callable[[Message], Message],
    ) -> None:
        self._tokenizer = tokenizer
        self._kwargs = dict(kwargs)
        self._today = today
        self._escaped = escaped
        self._shown: dict[tuple[_Shape, bool], list[int]] = {}
        self._shown_as_given: dict[tuple[str, ...], set[int]] = {}

    def render(self, messages: Sequence[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        """Return the text that asks for the next reply. `variables` replace the run's own."""
        if tools and not self.shows_tools:
            raise UserError("the model's chat template has no place for tools. Describe them in the prompt.")
        has_calls = any(message.role == "tool" or "tool_calls" in message.extra for message in messages)
        preface = self._description(tools) if tools and not self._lists_tools else ""
        spelling = self._calls[1] if has_calls else None
        return self._apply(self._with_known_roles(messages), spelling, tools, variables, preface)

    def check_all_show(self, messages: Sequence[Message], has_tools: bool) -> None:
        shape = _shape_of(messages)
        if missing := set(range(len(shape))).difference(self._shown_of(shape, has_tools)):
            raise UserError(f"the model's chat template would drop {_part(shape, min(missing))}.")

    def check_all_follow(self, said: Sequence[Message], has_tools: bool) -> None:
        """Refuse messages that would not show after the reply that they answer."""
        answers_call = has_tools and bool(said) and said[0].role == "tool"
        shape = (("user", False), ("assistant", answers_call), *_shape_of(said))
        shown = self._shown_of(shape, has_tools)
        if missing := set(range(1, len(shape))).difference(shown):
            raise UserError(f"the model's chat template would drop {_part(shape, min(missing))}.")
        if moved := set(range(1, len(shape))).difference(shown[shown.index(1) :]):
            raise UserError(f"the model's chat template would put {_part(shape, min(moved))} before the last reply.")

    @property
    def shows_tools(self) -> bool:
        return self._lists_tools or bool(self.call_format and self.call_format.write)

    @property
    def call_format(self) -> Format | None:
        """The format that reads back a tool call which the template has written."""
        return self._calls[0]

    @cached_property
    def _lists_tools(self) -> bool:
        return _PROBE in self._apply([Message("user", "-")], None, [_PROBE_TOOL])

    @cached_property
    def _calls(self) -> tuple[Format | None, Spelling]:
        for call_format in FORMATS:
            for spelling in _spellings(call_format):
                text = self._written(spelling, calls=1).partition(MARK)[2]
                if call_format.sign in text and _has_the_probes_call(text, call_format):
                    two = self._written(spelling, calls=2).partition(MARK)[2]
                    return call_format, replace(spelling, one_in_a_message=not two, alternates=two == text)
        spellings = _spellings(GRANITE)
        if "<|tool_call|>" in self._written(spellings[0], calls=1).partition(MARK)[0]:
            return GRANITE, replace(spellings[0], write=GRANITE.write)
        for spelling in spellings:  # calls that cannot be read may still be a part of a prompt
            text = self._written(spelling, calls=1).partition(MARK)[2]
            if _PROBE in text and str({"x": 1}) not in text:
                return None, spelling
        return None, spellings[0]

    def _written(self, spelling: Spelling, calls: int) -> str:
        """Return a chat with calls after a marked question, or nothing if the template refuses it."""
        reply = Message("assistant", "", {"tool_calls": [as_call(_PROBE, {"x": 1})] * calls})
        with suppress(UserError):
            return self._apply([Message("user", MARK), reply], spelling, [_PROBE_TOOL])
        return ""

    def _description(self, tools: Tools) -> str:
        """DeepSeek's templates write calls, and leave it to the system's message to name the tools."""
        assert self.call_format
        assert self.call_format.write
        schemas = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False, default=str) for tool in tools)
        example = self.call_format.write([{"name": "tool_name", "arguments": {"parameter": "value"}}])
        return f"## Tools\nYou can call these tools:\n{schemas}\n\nWrite a call in exactly this form:\n{example}"

    def _with_known_roles(self, messages: Sequence[Message]) -> list[Message]:
        """A developer's message is the system's where the template knows only that role, and those may become one."""
        first = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
        first, later = self._as_known(first), self._as_known(messages[len(first) :], "user", "assistant")
        if len(first) > 1 and not self._takes(first[0].role, first[1].role, "user"):
            first = [replace(first[0], content="\n\n".join(message.content for message in first))]
        users = [place for place, message in enumerate(later) if message.role == "user"]
        if first and users and later[-1].role != "user" and self._shows_system_only_before_last_question:
            question = later[users[-1]]
            later[users[-1]] = replace(question, content=f"{first.pop().content}\n\n{question.content}")
        return first + later

    @property
    def _shows_system_only_before_last_question(self) -> bool:
        """Mistral's puts the system's text into a user's message, but only if the chat ends with that."""
        return self._takes("system", "user") and self._shown_of_roles("system", "user", "assistant") == {1, 2}

    def _as_known(self, messages: Sequence[Message], *before: str) -> list[Message]:
        return [
            replace(message, role="system")
            if message.role == "developer" and not self._takes(*before, "developer", "user")
            else message
            for message in messages
        ]

    def _takes(self, *roles: str) -> bool:
        return len(self._shown_of_roles(*roles)) == len(roles)

    def _shown_of_roles(self, *roles: str) -> set[int]:
        """Return the numbers of the messages that show with these very roles. None does if the template refuses."""
        if roles not in self._shown_as_given:
            text = ""
            with suppress(UserError):
                text = self._apply(_probes(tuple((role, False) for role in roles)), None)
            self._shown_as_given[roles] = set(map(int, _NUMBERED_PROBE.findall(text)))
        return self._shown_as_given[roles]

    def _shown_of(self, shape: _Shape, has_tools: bool) -> list[int]:
        """Return the numbers of the messages that show in such a chat, in the order in which they do."""
        if (shape, has_tools) not in self._shown:
            if len(self._shown) == _MOST_SHAPES:
                self._shown.clear()
            text = self.render(_probes(shape), [_PROBE_TOOL] if has_tools else (), {})
            self._shown[shape, has_tools] = list(map(int, _NUMBERED_PROBE.findall(text)))
        return self._shown[shape, has_tools]

    def _apply(
        self,
        messages: Sequence[Message],
        spelling: Spelling | None,
        tools: Tools = (),
        variables: Mapping[str, Any] | None = None,
        preface: str = "",
    ) -> str:
        options = {"add_generation_prompt": True, "tokenize": False, **self._kwargs, **(variables or {})}
        if tools:
            options["tools"] = [dict(tool) for tool in tools]
        try:
            # Escaping comes second, since JSON text can spell a control token with escapes of its own.
            chat = [self._escaped(each).as_dict() for each in (spelled(messages, spelling) if spelling else messages)]
            if preface:
                own = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
                chat.insert(0, {"role": "system", "content": "\n\n".join([*own, preface])})
            source = self._tokenizer.get_chat_template(self._kwargs.get("chat_template"), options.get("tools"))
            if spelling and spelling.needs_no_content:
                source = _WITH_NULLS + source
                with_nulls = [each | {"content": None} if "tool_calls" in each else each for each in chat]
                options |= {"chat_template": source, "messages_with_nulls": with_nulls}
            if self._today and "strftime_now" in source:
                codes = {code: self._today.strftime(code) for code in _DATE_CODE.findall(source)}
                options |= {"chat_template": _FIXED_CLOCK + source, "date_codes": codes}
            return self._tokenizer.apply_chat_template(chat, **options)
        except Exception as error:  # a template is a program, and is given whatever an environment wrote
            raise UserError(f"the model's chat template refuses {_chat_of(_shape_of(messages))}: {error}") from None


def _spellings(call_format: Format) -> list[Spelling]:
    return [
        Spelling(call_format.id_of, as_text, no_content) for no_content in (False, True) for as_text in (False, True)
    ]


def _has_the_probes_call(text: str, call_format: Format) -> bool:
    written = (call_format.read(opening, [_PROBE_TOOL]) for opening in call_format.opening.finditer(text))
    return any(replace(call, id="") == ToolCall(_PROBE, {"x": 1}) for each in written for call in each.calls)


def _shape_of(messages: Sequence[Message]) -> _Shape:
    return tuple((message.role, bool(calls_of(message))) for message in messages)


def _probes(shape: _Shape) -> list[Message]:
    marks = (f"{_PROBE}_{number}_" for number in range(len(shape)))
    return [
        Message(role, "", {"tool_calls": [as_call(mark, {"x": 1})]})
        if has_calls
        else Message(role, mark, {"name": "-"} if role == "tool" else {})
        for (role, has_calls), mark in zip(shape, marks, strict=True)
    ]


def _part(shape: _Shape, number: int) -> str:
    role, has_calls = shape[number]
    return f"the {'tool_calls' if has_calls else 'text'} of the {role} in {_chat_of(shape)}"


def _chat_of(shape: _Shape) -> str:
    earlier = [f"{len(shape) - _MOST_ROLES} earlier messages"] if len(shape) > _MOST_ROLES else []
    return "a chat of " + ", ".join([*earlier, *(role for role, _ in shape[-_MOST_ROLES:])])
