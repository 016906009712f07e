"""A chat under way, with the very tokens that were sampled in it. Each turn gives a new value, so a chat can branch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from nvfp4_rl.data.chat import Chat, Variables
from nvfp4_rl.envs.problem import Message, Prompt, Reply, Tools, as_messages


@dataclass(frozen=True, eq=False)
class Conversation:
    """It either asks for a reply, and `tokens` is the prompt, or ends with one.

    Of more tokens than a `limit`, it may hold only a part.
    """

    chat: Chat
    messages: Sequence[Message]
    tools: Tools
    variables: Variables
    tokens: list[int]
    thought: str = ""  # the tag that its last prompt leaves open
    reply: Reply = field(default_factory=Reply)  # the last one

    @classmethod
    def open(
        cls, chat: Chat, prompt: Prompt, tools: Tools = (), variables: Variables = None, limit: int | None = None
    ) -> Self:
        tokens = chat.opening(prompt, tools, variables, limit)
        return cls(chat, as_messages(prompt), tools, variables, tokens, chat.opened_thought(prompt, tools, variables))

    def replied(self, response: list[int], earlier_calls: int = 0) -> Self:
        """Add what the policy sampled. Its tool calls are numbered from `earlier_calls`."""
        reply = Reply(self.chat.reply(response, self.thought))
        reply.tool_calls = self.chat.tool_calls(reply, self.tools, earlier_calls)
        messages = [*self.messages, Message("assistant", str(reply))]
        return replace(self, messages=messages, tokens=self.tokens + response, reply=reply)

    def extended(self, said: Prompt, limit: int | None = None) -> Self:
        """Answer the last reply, and ask for the next."""
        tokens = self.tokens + self.chat.continuation(said, self.tokens[-1], self.variables, limit)
        thought = self.chat.opened_thought(said, variables=self.variables, is_later=True)
        return replace(self, messages=[*self.messages, *as_messages(said)], tokens=tokens, thought=thought)
