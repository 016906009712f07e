"""The formats that models write tool calls in. A call is read whole, or it is an error for the policy to hear."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from nvfp4_rl.data.arguments import Unreadable, as_arguments, as_object, json_at, typed
from nvfp4_rl.envs.problem import ToolCall, Tools

type Functions = Sequence[Mapping[str, Any]]  # the `name` and `arguments` of some calls

_NAME = r"[^\s<>]+"
_SPACE = re.compile(r"\s*")
_MORE_JSON = re.compile(r'\s*[\[\]{}",]')
_JSON_KEYS = {"name", "arguments", "parameters", "id", "type"}


class Written(NamedTuple):
    """What follows one opening tag."""

    calls: list[ToolCall]
    end: int
    unread: str = ""  # the text of the calls that have an error


def _any_id(name: str, number: int, given: str) -> str:
    return given or f"call{number:05}"


@dataclass(frozen=True)
class Format:
    """How a family writes calls.

    Attributes:
        opening: begins a call, or a list of them.
        closing: ends it, given that no argument has this text.
        id_of: a call's id from its name, its number and the id that it came with. It keeps one that the template takes.
        write: for templates that leave it to the prompt to show a call.
        sign: a text that only this format's templates write in a call, where `opening` is no tag.
    """

    opening: re.Pattern[str]
    closing: re.Pattern[str]
    parse: Callable[[str, int, Tools], Written]
    id_of: Callable[[str, int, str], str] = _any_id
    write: Callable[[Functions], str] | None = None
    sign: str = ""
    has_end_tag: bool = True

    def read(self, opening: re.Match[str], tools: Tools) -> Written:
        text = opening.string
        try:
            return self.parse(text, _after_space(text, opening.end()), tools)
        except Unreadable as error:
            # A call that a broken one quotes must not be run.
            closing = self.closing.search(text, opening.end()) if self.has_end_tag else None
            end = closing.end() if closing else len(text)
            return Written([_unreadable(error)], end, text[opening.start() : end])

    def numbered(self, calls: Sequence[ToolCall], first: int) -> tuple[ToolCall, ...]:
        return tuple(
            replace(call, id=self.id_of(call.name, number, call.id)) for number, call in enumerate(calls, first)
        )


def _json_calls(ending: re.Pattern[str], text: str, start: int, _: Tools, has_ids: bool = False) -> Written:
    """Parse `{"name": ..., "arguments": ...}`, or a list of those."""
    value, end = json_at(text, start)
    if ended := ending.match(text, end):
        end = ended.end()
    elif _MORE_JSON.match(text, end):
        raise Unreadable("its JSON goes on after its end")
    if not value or not isinstance(value, list):
        return Written([_call_from(value, has_ids)], end)
    calls, unread = [], []
    for item in value:
        try:
            calls.append(_call_from(item, has_ids))
        except Unreadable as error:
            calls.append(_unreadable(error))
            unread.append(json.dumps(item, ensure_ascii=False))
    return Written(calls, end, "\n".join(unread))


def _call_from(value: Any, has_ids: bool) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        raise Unreadable("it needs a 'name' and 'arguments'")
    if value.keys() - _JSON_KEYS or value.keys() >= {"arguments", "parameters"}:
        raise Unreadable("it may have only a 'name' and 'arguments'")
    arguments = _checked(as_arguments(value.get("arguments", value.get("parameters", {}))))
    return ToolCall(value["name"], arguments, str(value.get("id", "")) if has_ids else "")


def _named_json(head: re.Pattern[str], ending: re.Pattern[str], text: str, start: int, _: Tools) -> Written:
    """Parse a name between tags, and then the arguments as JSON."""
    if not (named := head.match(text, start)):
        raise Unreadable("it does not begin with a tool's name in the right form")
    arguments: Any = {}
    end = _after_space(text, named.end())
    if end == len(text) or not ending.match(text, end):
        arguments, end = json_at(text, end)
    if not (ended := ending.match(text, end)):
        raise Unreadable("it does not end after its arguments")
    return Written([ToolCall(named["name"], _checked(arguments), named.groupdict().get("id", ""))], ended.end())


@dataclass(frozen=True)
class _Parameters:
    """Parses calls whose values stand between tags, with nothing escaped.

    An end tag ends a value only if the call can go on from there.
    """

    head: re.Pattern[str]
    key_tag: str
    key: re.Pattern[str]
    value_end: re.Pattern[str]
    ending: re.Pattern[str]

    def __call__(self, text: str, start: int, tools: Tools) -> Written:
        if not (head := self.head.match(text, start)):
            raise Unreadable("it does not begin with a tool's name in the right form")
        name, place, pairs = head[1], head.end(), []
        while not (ended := self.ending.match(text, place)):
            if not (key := self.key.match(text, place)):
                raise Unreadable("it has neither a parameter nor its end tag where one must be")
            following = text.find(self.key_tag, key.end())
            end = self.value_end.search(text, key.end(), len(text) if following < 0 else following + len(self.key_tag))
            if not end:
                raise Unreadable(f"its {key[1]!r:.60} is not closed before the next parameter or the call's end")
            pairs.append((key[1], typed(text[key.end() : end.start()], tools, name, key[1])))
            place = end.end()
        return Written([ToolCall(name, as_object(pairs))], ended.end())


def _checked(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise Unreadable("its 'arguments' must be an object")
    return arguments


def _unreadable(cause: Unreadable) -> ToolCall:
    return ToolCall("", {}, error=f"The tool call cannot be read: {cause}.")


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _mistral_id(name: str, number: int, given: str) -> str:
    return given if re.fullmatch("[a-zA-Z0-9]{9}", given) else f"call{number % 100_000:05}"


def _kimi_id(name: str, number: int, given: str) -> str:
    """Its templates show a call's name only within the id, and repeat the id above the result."""
    fits = re.fullmatch(rf"functions\.{re.escape(name) or _NAME}:\d+", given)
    return given if fits else f"functions.{name or 'unknown'}:{number}"


def _deepseek_tag(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _in_a_section(tags: Sequence[str], head: str, after_arguments: str = "") -> Format:
    """Return a format with tags that begin the calls, begin one, end it and end them all."""
    first, begin, end, last = map(re.escape, tags)
    closing = rf"{end}(?:\s*{last})?"
    parse = partial(_named_json, re.compile(head), re.compile(rf"\s*{after_arguments}(?:{closing}|\Z)"))
    return Format(re.compile(rf"{first}(?:\s*{begin})?|{begin}"), re.compile(closing), parse)


def _deepseek(head: str, after_arguments: str, form: str) -> Format:
    tags = [_deepseek_tag(f"tool {words}") for words in ("calls begin", "call begin", "call end", "calls end")]
    separator = _deepseek_tag("tool sep")

    def write(functions: Functions) -> str:
        texts = [form.format(each["name"], separator, json.dumps(each["arguments"])) for each in functions]
        return tags[0] + "".join(tags[1] + text + tags[2] for text in texts) + tags[3]

    return replace(_in_a_section(tags, head.format(separator), after_arguments), write=write)


def _granite_list(functions: Functions) -> str:
    return "<|tool_call|>" + json.dumps(functions, ensure_ascii=False)


_TAG, _END_TAG = re.compile("<tool_call>"), re.compile("</tool_call>")
_SPACED_END_TAG = re.compile(r"\s*</tool_call>")
_LIST_END = re.compile(r"\]")
# A JSON answer may have a name too.
_BARE_CALL = r'\{\s*(?:"type":\s*"function",\s*)?"name"\s*:\s*"[^"\n]*"\s*,\s*"(?:parameters|arguments)"'

_QWEN = Format(_TAG, _END_TAG, partial(_json_calls, _SPACED_END_TAG))
_QWEN_CODER = Format(
    _TAG,
    _END_TAG,
    _Parameters(
        head=re.compile(r"<function=([^<>\n]+)>"),
        key_tag="<parameter=",
        key=re.compile(r"\s*<parameter=([^<>\n]+)>\n?"),
        value_end=re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|</function>))"),
        ending=re.compile(r"\s*</function>\s*(?:</tool_call>|(?=<tool_call>)|\Z)"),
    ),
)
_GLM = Format(
    _TAG,
    _END_TAG,
    _Parameters(
        head=re.compile(r"([\w.:/-]+)"),
        key_tag="<arg_key>",
        key=re.compile(r"\s*<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>"),
        value_end=re.compile(r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>))"),
        ending=_SPACED_END_TAG,
    ),
)
_MISTRAL = Format(
    re.compile(r"\[TOOL_CALLS\]"),
    _LIST_END,
    partial(_json_calls, re.compile(r"\s*(?=\[TOOL_CALLS\])"), has_ids=True),
    _mistral_id,
    has_end_tag=False,
)
_DEEPSEEK_V3 = _deepseek(
    rf"function{{}}(?P<name>{_NAME})\s+```(?:json)?", r"```\s*", "function{1}{0}\n```json\n{2}\n```"
)
_DEEPSEEK_V3_1 = _deepseek(rf"(?P<name>{_NAME})\s*{{}}", "", "{0}{1}{2}")
_KIMI = replace(
    _in_a_section(
        [f"<|tool_{words}|>" for words in ("calls_section_begin", "call_begin", "call_end", "calls_section_end")],
        rf"(?P<id>(?:functions\.)?(?P<name>{_NAME}):\d+)\s*<\|tool_call_argument_begin\|>",
    ),
    id_of=_kimi_id,
)
_LLAMA = Format(
    re.compile(rf'<\|python_tag\|>|(?={_BARE_CALL})|\A\s*(?=\{{\s*"parameters"\s*:)'),
    re.compile(r'\}\s*\}|"\)'),  # the second is for its built-in tools
    partial(_json_calls, re.compile(rf"[\s;,]*(?={_BARE_CALL}|\Z)")),
    sign='"parameters"',
    has_end_tag=False,
)
# The rest of the header lies between the name and the arguments. `harmony.py` takes whole replies apart.
HARMONY = Format(
    re.compile(r"to="),
    re.compile(r"\}(?=<\|call\|>)"),
    partial(
        _named_json,
        re.compile(rf"functions\.(?P<name>{_NAME}+)(?:[^<]|<\|(?:channel|constrain)\|>)*<\|message\|>"),
        re.compile(r"\s*(?=<\|call\|>|\Z)"),
    ),
    sign="<|call|>",
    has_end_tag=False,
)

FORMATS = (_QWEN, _QWEN_CODER, _GLM, _MISTRAL, _DEEPSEEK_V3, _DEEPSEEK_V3_1, _KIMI, _LLAMA, HARMONY)
# Granite 3's template only describes its calls. It asks for one tag, and the model writes another.
GRANITE = Format(
    re.compile(r"<\|tool_call\|>|<tool_call>"),
    _LIST_END,
    partial(_json_calls, _SPACED_END_TAG),
    write=_granite_list,
    has_end_tag=False,
)
