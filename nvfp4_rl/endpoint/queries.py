"""What clients ask and get, apart from the dialect that they say it in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nvfp4_rl.envs.environments import POLICY
from nvfp4_rl.envs.problem import Message, ToolCall, Tools


@dataclass(frozen=True)
class Query:
    seat: str = POLICY
    messages: Sequence[Message] = ()
    tokens: list[int] | None = None  # a client that renders its own prompts sends these in place of messages
    tools: Tools = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    samples: int = 1
    max_tokens: int | None = None
    stop_strings: Sequence[str] = ()
    stop_tokens: frozenset[int] = frozenset()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the settings that it gives, such as `temperature`
    seed: int | None = None
    constraint: str | None = None  # the key with which it asks to constrain the reply's form
    one_call: bool = False
    streams: bool = False
    wants_pieces: bool = False
    only_counts: bool = False  # the prompt's tokens


@dataclass(frozen=True)
class Choice:
    """One reply. Until it has `finished`, it has only the beginnings of its two texts."""

    content: str = ""
    reasoning: str = ""
    finished: bool = False
    tool_calls: Sequence[ToolCall] = ()
    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    pieces: Sequence[str] = ()  # each token's text, if the query wants them
    truncated: bool = False
    stop_string: str | None = None  # the query's own, if one ended it


@dataclass(frozen=True)
class Outcome:
    prompt: Sequence[int]
    choices: Sequence[Choice] = ()

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self.choices)

    @property
    def sampled(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @classmethod
    def of_key(cls) -> "Refusal":
        return cls("The API key is wrong, or its episode has ended.", 401, "invalid_api_key")


class TooLong(Refusal):
    """Agents tell this one by its wording, which each dialect has its own of."""

    def __init__(self, tokens: int, max_length: int) -> None:
        message = f"This model's maximum context length is {max_length} tokens, the reply included."
        super().__init__(f"{message} The prompt has {tokens} or more.", code="context_length_exceeded")
        self.tokens = tokens
        self.max_length = max_length
