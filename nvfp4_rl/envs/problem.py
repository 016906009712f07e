"""What an environment is given."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Problem:
    prompt: str | tuple[Message, ...]
    answer: str
