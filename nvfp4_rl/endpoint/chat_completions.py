"""OpenAI's Chat Completions, with vLLM's additions for reasoning, token ids and template variables."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from nvfp4_rl.data.templates import check_template_variables
from nvfp4_rl.endpoint.dialect import (
    Dialect,
    Json,
    Part,
    Positive,
    Samples,
    Sampling,
    StopStrings,
    cannot_continue,
    event,
)
from nvfp4_rl.endpoint.queries import Choice, Outcome, Query
from nvfp4_rl.envs.problem import Message, ToolCall, message_from


class _Text(Part):
    type: Literal["text"]
    text: str


class _Function(Part):
    name: str
    arguments: str | Json = "{}"


class _Call(Part):
    id: str | None = None
    function: _Function


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        return message_from({"content": ""} | self.model_dump(exclude_none=True))


class _Schema(Part):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(Part):
    type: Literal["function"]
    function: _Schema


class _StreamOptions(Part):
    include_usage: bool | None = None


class ChatCompletion(Dialect, Sampling):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    continue_final_message: bool | None = None
    n: Samples | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: StopStrings | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: Literal[0] | None = None
    return_token_ids: bool | None = None
    chat_template_kwargs: Json | None = None

    def query(self) -> Query:
        if self.continue_final_message:
            raise cannot_continue()
        constraint = None if self.tool_choice in (None, "auto", "none") else "tool_choice"
        constraint = constraint if self.response_format in (None, {"type": "text"}) else "response_format"
        check_template_variables(variables := self.chat_template_kwargs or {})
        return Query(
            messages=[each.message() for each in self.messages],
            tools=[each.model_dump(exclude_none=True) for each in self.tools or () if self.tool_choice != "none"],
            variables=variables,
            samples=self.n or 1,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop_strings=self.stop or (),
            sampling=self.given_sampling(),
            seed=self.seed,
            constraint=constraint,
            one_call=self.parallel_tool_calls is False,
            streams=bool(self.stream),
            wants_pieces=bool(self.logprobs),
        )

    def response(self, outcome: Outcome) -> Json:
        choices = []
        for index, choice in enumerate(outcome.choices):
            message = {"role": "assistant", "content": choice.content or (None if choice.tool_calls else "")}
            message |= _present(reasoning_content=choice.reasoning, tool_calls=list(map(_call, choice.tool_calls)))
            choices.append({"index": index, "message": message, **self._ending(choice)})
        return self._wrapped("chat.completion", choices) | {"usage": usage(outcome)} | self._prompt_ids(outcome)

    def events(self, earlier: Outcome | None, outcome: Outcome) -> Iterator[str]:
        def chunk(index: int, delta: Json, **more: Any) -> Json:
            return self._wrapped("chat.completion.chunk", [{"index": index, "delta": delta, **more}])

        for index, choice in enumerate(outcome.choices):
            sent = earlier.choices[index] if earlier else Choice()
            if not earlier:
                yield event(chunk(index, {"role": "assistant", "content": ""}) | self._prompt_ids(outcome))
            if sent.finished:
                continue
            if reasoning := choice.reasoning.removeprefix(sent.reasoning):
                yield event(chunk(index, {"reasoning_content": reasoning}))
            if content := choice.content.removeprefix(sent.content):
                yield event(chunk(index, {"content": content}))
            for number, call in enumerate(choice.tool_calls):
                yield event(chunk(index, {"tool_calls": [{"index": number, **_call(call)}]}))
            if choice.finished:
                yield event(chunk(index, {}, **self._ending(choice)))
        if outcome.finished:
            if self.stream_options and self.stream_options.include_usage:
                yield event(self._wrapped("chat.completion.chunk", []) | {"usage": usage(outcome)})
            yield "data: [DONE]\n\n"

    def _wrapped(self, kind: str, choices: list[Json]) -> Json:
        name = f"chatcmpl-{self._id}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self.model, "choices": choices}

    def _ending(self, choice: Choice) -> Json:
        reason = "length" if choice.truncated else "tool_calls" if choice.tool_calls else "stop"
        ending: Json = {"finish_reason": reason, "logprobs": None}
        if self.logprobs:
            ending["logprobs"] = {
                "content": [
                    {"token": piece, "logprob": logprob, "bytes": None, "top_logprobs": []}
                    for piece, logprob in zip(choice.pieces, choice.logprobs, strict=True)
                ]
            }
        return ending | ({"token_ids": choice.tokens} if self.return_token_ids else {})

    def _prompt_ids(self, outcome: Outcome) -> Json:
        return {"prompt_token_ids": outcome.prompt} if self.return_token_ids else {}


def usage(outcome: Outcome) -> Json:
    prompt, sampled = len(outcome.prompt), outcome.sampled
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def _call(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
