"""What rewards and environments are given: problems, messages and the policy's replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nvfp4_rl.errors import UserError

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Message:
    """One message of a chat. `extra` has further keys for the chat template, such as `tool_calls` or `tool_call_id`."""

    role: str
    content: str
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        return {**self.extra, "role": self.role, "content": self.content}


type Prompt = str | Sequence[Message]
type Tools = Sequence[Mapping[str, Any]]  # JSON schemas, as chat templates take them


@dataclass(frozen=True)
class Problem:
    """A prompt, and what its reward may need.

    Attributes:
        answer: the label, or None. A number comes as the text that the file has, and a list or a mapping as it is.
        row: all columns of the data set, untouched.
        tools: the schemas in the row's `tools` column.
        template_kwargs: the variables in its `chat_template_kwargs` column.
    """

    prompt: Prompt
    answer: Any = None
    row: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    tools: Tools = field(default=(), repr=False, compare=False)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class ToolCall:
    """A call that the policy wrote. If it cannot be read, `error` says why, and it has no name or arguments."""

    name: str
    arguments: dict[str, Any]
    id: str = ""
    error: str | None = None

    def result(self, content: object) -> Message:
        """Return the message that answers this call."""
        return Message("tool", str(content), {"name": self.name, "tool_call_id": self.id})


class Reply(str):
    """The policy's text, with the calls in it. A reply is `truncated` if a limit on its length ended it.

    Attributes:
        reasoning: the text of its thought, without the tags.
    """

    tool_calls: tuple[ToolCall, ...] = ()
    truncated: bool = False
    reasoning: str = ""

    @cached_property
    def content(self) -> str:
        """The text without its thought, and without the calls that were read. An unreadable one stays in it."""
        return str(self)


def as_messages(prompt: Prompt) -> Sequence[Message]:
    return [Message("user", prompt)] if isinstance(prompt, str) else prompt


def message_from(item: Any) -> Message:
    """Read a message as data sets and OpenAI's clients write it. Errors continue a sentence about its list."""
    if isinstance(item, Message):
        if isinstance(item.role, str) and isinstance(item.content, str):
            return item
        item = item.as_dict()
    named = item.items() if isinstance(item, Mapping) else ()
    fields = {str(name).casefold(): value for name, value in named if value is not None}
    role = fields.pop("role", None)
    content = _text_of(fields.pop("content", "" if fields.get("tool_calls") else None))
    if not isinstance(role, str) or content is None:
        raise UserError(f"has a message without text for 'role' and 'content': {item!r:.60}.")
    if role.lower() not in ROLES:
        raise UserError(f"has the role {role!r:.60}, not one of {', '.join(ROLES)}.")
    # Templates test for a key's presence, and a table gives every message every key.
    return Message(role.lower(), content, {name: value for name, value in fields.items() if value not in ("", [])})


def _text_of(content: Any) -> str | None:
    """Return a message's content as text, or None unless it is text, a number or a list of text parts."""
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        texts = [part for part in parts if isinstance(part, str)]
        return "".join(texts) if len(texts) == len(parts) else None
    is_text = isinstance(content, str | int | float) and not isinstance(content, bool)
    return str(content) if is_text else None
