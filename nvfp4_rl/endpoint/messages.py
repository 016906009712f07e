"""Anthropic's Messages."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from nvfp4_rl.endpoint.dialect import Dialect, Json, Part, Positive, Sampling, StopStrings, cannot_continue, event
from nvfp4_rl.endpoint.queries import Choice, Outcome, Query, Refusal, TooLong
from nvfp4_rl.envs.problem import Message, ToolCall, message_from

# Claude Code begins its system prompt with this and a hash that changes, so no request would extend an earlier one.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_AS_BLOCKS = BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value)


class _Text(Part):
    type: Literal["text"]
    text: str


class _Thinking(Part):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Text], _AS_BLOCKS] = Field(default_factory=list)


class _Message(Part):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]], _AS_BLOCKS
    ]

    def messages(self) -> list[Message]:
        """Each result of a tool becomes a message of its own."""
        results = [
            Message("tool", _joined(each.content), {"tool_call_id": each.tool_use_id})
            for each in self._blocks(_ToolResult)
        ]
        if results and not self._blocks(_Text):
            return results
        own = {
            "role": self.role,
            "content": _joined(self._blocks(_Text)),
            "reasoning_content": "".join(each.thinking for each in self._blocks(_Thinking)),
            "tool_calls": [
                {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": each.input}}
                for each in self._blocks(_ToolUse)
            ],
        }
        return [*results, message_from(own)]

    def _blocks[T](self, kind: type[T]) -> list[T]:
        return [block for block in self.content if isinstance(block, kind)]


class _Tool(Part):
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")


class _ToolChoice(Part):
    type: str = "auto"
    disable_parallel_tool_use: bool = False


class _OutputConfig(Part):
    format: Json | None = None


class Messages(Dialect, Sampling):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: Annotated[list[_Text], _AS_BLOCKS] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    max_tokens: Positive | None = None
    stop_sequences: StopStrings | None = None
    stream: bool | None = None

    _open_block: tuple[int, str] = PrivateAttr((-1, ""))  # of the stream: its index and type

    def query(self) -> Query:
        if self.messages[-1].role == "assistant":
            raise cannot_continue()
        choice = self.tool_choice or _ToolChoice()
        constraint = None if choice.type in ("auto", "none") else "tool_choice"
        constraint = "output_config" if self.output_config and self.output_config.format else constraint
        system = _joined([block for block in self.system or () if not block.text.startswith(_BILLING_BLOCK)])
        messages = [message for each in self.messages for message in each.messages()]
        tools = self.tools if self.tools and choice.type != "none" else []
        return Query(
            messages=[Message("system", system), *messages] if system else messages,
            tools=[{"type": "function", "function": each.model_dump(exclude_none=True)} for each in tools],
            max_tokens=self.max_tokens,
            stop_strings=self.stop_sequences or (),
            sampling=self.given_sampling(),
            constraint=constraint,
            one_call=choice.disable_parallel_tool_use,
            streams=bool(self.stream),
        )

    def response(self, outcome: Outcome) -> Json:
        [choice] = outcome.choices
        texts = [_text_block(kind, text) for kind, text in _texts(choice).items() if text]
        return self._message(outcome, [*texts, *map(_tool_use, choice.tool_calls)]) | _ending(choice)

    def events(self, earlier: Outcome | None, outcome: Outcome) -> Iterator[str]:
        [choice] = outcome.choices
        if not earlier:
            yield _event("message_start", message=self._message(Outcome(outcome.prompt), []))
        sent = _texts(earlier.choices[0] if earlier else Choice())
        for kind, text in _texts(choice).items():
            if more := text.removeprefix(sent[kind]):
                if self._open_block[1] != kind:
                    yield from self._next_block(_text_block(kind, ""))
                yield self._delta({"type": f"{kind}_delta", kind: more})
        for call in choice.tool_calls:
            yield from self._next_block(_tool_use(call) | {"input": {}})
            yield self._delta({"type": "input_json_delta", "partial_json": json.dumps(call.arguments)})
        if choice.finished:
            yield from self._next_block(None)
            yield _event("message_delta", delta=_ending(choice), usage={"output_tokens": outcome.sampled})
            yield _event("message_stop")

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        message = str(refusal)
        if isinstance(refusal, TooLong):
            message = f"prompt is too long: {refusal.tokens} tokens > {refusal.max_length - 1} maximum"
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    @classmethod
    def error_event(cls, refusal: Refusal) -> str:
        return event(cls.error(refusal), "error")

    def _message(self, outcome: Outcome, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(outcome.prompt), "output_tokens": outcome.sampled},
        }

    def _next_block(self, block: Json | None) -> Iterator[str]:
        index, kind = self._open_block
        if kind:
            yield _event("content_block_stop", index=index)
        if block:
            self._open_block = index + 1, block["type"]
            yield _event("content_block_start", index=index + 1, content_block=block)

    def _delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=self._open_block[0], delta=delta)


class TokenCount(Messages):
    def query(self) -> Query:
        return replace(super().query(), only_counts=True, streams=False)

    def response(self, outcome: Outcome) -> Json:
        return {"input_tokens": len(outcome.prompt)}


def _joined(blocks: Sequence[_Text]) -> str:
    return "\n".join(block.text for block in blocks)


def _texts(choice: Choice) -> dict[str, str]:
    return {"thinking": choice.reasoning, "text": choice.content}


def _text_block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _ending(choice: Choice) -> Json:
    reason = "tool_use" if choice.tool_calls else "stop_sequence" if choice.stop_string else "end_turn"
    return {"stop_reason": "max_tokens" if choice.truncated else reason, "stop_sequence": choice.stop_string}


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, kind)
