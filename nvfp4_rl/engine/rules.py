"""The limits that a run puts on every reply. It imports no torch, so that a dry run can use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.engine.requests import Request, SamplingParams


@dataclass(frozen=True)
class Rules:
    """How episodes are played, in training or in evaluation."""

    max_tokens: int  # of one reply
    max_length: int  # of one context, with its replies
    top_k: int | None = None
    top_p: float | None = None
    records_sets: bool = False  # that top-k and top-p keep, for the trainer

    def sampling(self, temperature: float) -> SamplingParams:
        return SamplingParams(temperature, self.top_k, self.top_p, self.records_sets)

    def room_after(self, prompt: Sequence[int]) -> int:
        return min(self.max_tokens, self.max_length - len(prompt))

    def request(self, asking: Conversation, seeds: list[int], sampling: SamplingParams, group: int) -> Request:
        chat = asking.chat
        stop_rule = partial(chat.has_stop_string, thought=asking.thought) if chat.stop_strings else None
        return Request(
            asking.tokens, seeds, self.room_after(asking.tokens), sampling, chat.stop_tokens, stop_rule, group
        )
