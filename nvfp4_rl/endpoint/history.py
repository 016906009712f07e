"""Finding the sampled tokens behind the messages that a client sends back.

A client sends its whole chat as text each time, and tokenizing that again would not give the tokens that were sampled.
So each reply is kept under a hash of the chat that it ends, in the form in which the client got it.
"""

import json
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple

from nvfp4_rl.data.arguments import as_arguments
from nvfp4_rl.data.chat import Chat, Variables, with_system_prompt
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.data.history import as_call, calls_of
from nvfp4_rl.endpoint.queries import Choice, Query
from nvfp4_rl.envs.problem import Message
from nvfp4_rl.errors import UserError

_MOST_ALIKE = 128


class Asking(NamedTuple):
    conversation: Conversation  # that asks for a reply
    digest: bytes  # of its messages


@dataclass(frozen=True)
class _Kept:
    conversation: Conversation  # without its tokens, since each turn of a long chat would hold a list of them all
    tokens: Sequence[int]
    reasoning: str


class History:
    def __init__(self, most_replies: int | None = None) -> None:
        self._replies: dict[bytes, list[_Kept]] = {}  # several, if they differ only in what clients do not send back
        self._most_replies = most_replies

    def asking(self, chat: Chat, query: Query, system_prompt: str | None, variables: Variables, limit: int) -> Asking:
        """Go on from the last of the query's messages that was sampled here, if all before it are as they were then."""
        messages = query.messages
        variables = {**(variables or {}), **query.variables}
        start = _chained(b"", [query.seat, query.tools, variables, system_prompt])  # no seat sees another's thoughts
        digests = list(accumulate(map(_gist, messages), _chained, initial=start))
        for count in range(len(messages) - 1, 0, -1):
            # Most clients drop a reply's reasoning. One that changes it has rewritten the reply.
            reasoning = messages[count - 1].extra.get("reasoning_content", "").strip()
            newest_first = reversed(self._replies.get(digests[count], []))
            if kept := next((each for each in newest_first if reasoning in ("", each.reasoning)), None):
                earlier = replace(kept.conversation, chat=chat, tokens=list(kept.tokens))
                with suppress(UserError):  # the template moves a new message before the reply, or refuses it below
                    return Asking(earlier.extended(messages[count:], limit), digests[-1])
                break
        whole = with_system_prompt(messages, system_prompt)
        return Asking(Conversation.open(chat, whole, query.tools, variables, limit), digests[-1])

    def add(self, asking: Asking, replied: Conversation, sent: Choice) -> None:
        calls = [as_call(call.name, call.arguments) for call in sent.tool_calls]
        digest = _chained(asking.digest, _gist(Message("assistant", sent.content, {"tool_calls": calls})))
        kept = _Kept(replace(replied, tokens=[]), array("i", replied.tokens), sent.reasoning.strip())
        self._replies[digest] = [*self._replies.pop(digest, [])[-_MOST_ALIKE:], kept]
        if self._most_replies and len(self._replies) > self._most_replies:
            del self._replies[next(iter(self._replies))]


def next_call_number(messages: Sequence[Message]) -> int:
    """Return one above those in the ids of the chat's tool calls, so that no id comes twice after a compaction."""
    ids = (call.get("id", "") for message in messages for call in calls_of(message))
    return max((int(found[1]) + 1 for each in ids if (found := re.fullmatch(r"\D+(\d{1,5})", each))), default=0)


def _gist(message: Message) -> Any:
    """Return what stays the same when a client stores a message: it may trim a reply, and write arguments anew."""
    functions = (call["function"] for call in calls_of(message))
    calls = [(each["name"], as_arguments(each["arguments"])) for each in functions]
    if message.role == "assistant":
        return message.role, message.content.strip(), calls
    return message.role, message.content, message.extra.get("name")


def _chained(digest: bytes, value: Any) -> bytes:
    return sha256(digest + json.dumps(value, sort_keys=True, default=str).encode()).digest()
