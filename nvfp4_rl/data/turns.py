"""The text between two turns. It is cut from the whole chat, since templates write it by what came before."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from nvfp4_rl.data.history import as_call, calls_of
from nvfp4_rl.data.templates import Template, new_mark
from nvfp4_rl.envs.problem import Message, Tools
from nvfp4_rl.errors import UserError

_REPLY_END = new_mark()


def text_after_reply(
    template: Template, earlier: Sequence[Message], said: Sequence[Message], tools: Tools, variables: Mapping[str, Any]
) -> str:
    """Return what the template writes from the end of the reply that `earlier` ends with, up to the next reply."""
    template.check_all_follow(said, bool(tools))
    with suppress(UserError):
        return _cut(template, earlier, said, tools, variables)
    # What the policy wrote must not end an episode, and its tokens are there already.
    following = pairwise([*earlier, *said[:1], Message("", "")])
    plain = [_plain(template, message, after) for message, after in following][: len(earlier)]
    return _cut(template, plain, said, tools, variables)


def _cut(
    template: Template, earlier: Sequence[Message], said: Sequence[Message], tools: Tools, variables: Mapping[str, Any]
) -> str:
    *before, reply = earlier
    if calls := calls_of(reply):
        last = as_call(calls[-1]["function"]["name"], {"x": _REPLY_END}, calls[-1]["id"])
        reply = replace(reply, content="", extra={**reply.extra, "tool_calls": [*calls[:-1], last]})
    else:
        reply = replace(reply, content=reply.content + _REPLY_END)
    _, mark, text = template.render([*before, reply, *said], tools, variables).rpartition(_REPLY_END)
    if mark and not calls:
        return text
    if mark and template.call_format and (closing := template.call_format.closing.search(text)):
        return text[closing.end() :]
    raise UserError("the model's chat template drops an earlier reply, so it takes no second turn.")


def _plain(template: Template, message: Message, following: Message) -> Message:
    """Return a reply that any template takes: it has a call if, and only if, a tool answers it."""
    if message.role != "assistant":
        return message
    if following.role != "tool" or not template.call_format:
        return Message("assistant", "-")
    name = str(following.extra.get("name") or "unknown")
    return Message("assistant", "", {"tool_calls": [as_call(name, {}, following.extra.get("tool_call_id", ""))]})
