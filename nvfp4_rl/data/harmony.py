"""gpt-oss's format, harmony. A reply is several messages, and each one's header says what it is.

<|channel|>analysis<|message|>A thought.<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
"""

import re
from dataclasses import replace

from nvfp4_rl.data.history import calls_of
from nvfp4_rl.data.tool_calls import HARMONY
from nvfp4_rl.envs.problem import Message, Reply, ToolCall, Tools

CALL, RETURN = "<|call|>", "<|return|>"  # a reply ends with one of these. `<|end|>` only ends one of its messages
FINAL = "<|channel|>final<|message|>"  # the header of an answer
TOKENS = frozenset({"<|channel|>", "<|message|>", CALL, RETURN})

_BETWEEN_MESSAGES = re.compile(r"<\|end\|>(?:<\|start\|>(?:assistant)?)?")
_RECIPIENT = re.compile(r"(?<!\S)to=")


def read_harmony(said: str, tools: Tools, earlier_calls: int) -> Reply:
    """Analysis is the thought, a message with a recipient is a call, and any other is content."""
    thoughts: list[str] = []
    contents: list[str] = []
    calls: list[ToolCall] = []
    for message in _BETWEEN_MESSAGES.split(said):
        header, mark, body = message.partition("<|message|>")
        has_header = bool(mark) or "<|channel|>" in header or header.startswith(" to=")
        if tools and has_header and (recipient := _RECIPIENT.search(header)):
            opening = HARMONY.opening.match(message, recipient.start())
            assert opening
            written = HARMONY.read(opening, tools)
            calls += written.calls
            contents.append(written.unread)
        elif "<|channel|>analysis" in header:
            thoughts.append(body.strip())
        else:
            contents.append(body if has_header else message)
    reply = Reply(said)
    reply.reasoning = "\n\n".join(filter(None, thoughts))
    reply.content = "\n\n".join(filter(None, contents))
    reply.tool_calls = HARMONY.numbered(calls, earlier_calls)
    return reply


def as_harmony(message: Message) -> Message:
    """Its template knows a thought as `thinking`. Beside a call it takes one text, and writes that as a thought."""
    extra = dict(message.extra)
    thoughts = [extra.pop(key, None) for key in ("thinking", "reasoning_content", "reasoning")]
    if message.role != "assistant" or not (thought := next(filter(None, thoughts), None)):
        return replace(message, extra=extra)
    if calls_of(message):
        return replace(message, content="\n\n".join(filter(None, [str(thought), message.content])), extra=extra)
    return replace(message, extra=extra | {"thinking": thought})
