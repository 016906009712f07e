"""A chat under way, with the very tokens that were sampled in it. Each turn gives a new value, so a chat can branch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from nvfp4_rl.data.chat import Chat, Variables
from nvfp4_rl.data.history import message_of
from nvfp4_rl.envs.problem import Message, Prompt, Reply, Tools, as_messages


@dataclass(frozen=True, eq=False)
class Conversation:
    """It either asks for a reply, and `tokens` is the prompt, or ends with one.

    Its replies stand among the `messages` as OpenAI's clients send them back. Of more tokens than a `limit`, it may
    hold only a part.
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
        cls,
        chat: Chat,
        prompt: Prompt,
        tools: Tools = (),
        variables: Variables = None,
        limit: int | None = None,
        *,
        needs_calls: bool = True,
    ) -> Self:
        """Ask for a reply to a whole chat. If it `needs_calls`, tools whose calls cannot be read are refused."""
        tokens = chat.opening(prompt, tools, variables, limit)
        if tools and needs_calls:
            chat.check_reads_calls()
        return cls(chat, as_messages(prompt), tools, variables, tokens, chat.opened_thought(prompt, tools, variables))

    def replied(self, response: list[int], earlier_calls: int = 0) -> Self:
        """Add what the policy sampled. Its tool calls are numbered from `earlier_calls`."""
        reply = self.chat.read(response, self.thought, self.tools, earlier_calls)
        return replace(self, messages=[*self.messages, message_of(reply)], tokens=self.tokens + response, reply=reply)

    def extended(self, said: Prompt, limit: int | None = None) -> Self:
        """Answer the last reply, and ask for the next.

        The tokens so far stay, except for a stop token that the template would not write at that place.
        """
        messages = as_messages(said)
        tokens, thought = self.chat.continued(self.tokens, self.messages, messages, self.tools, self.variables, limit)
        return replace(self, messages=[*self.messages, *messages], tokens=tokens, thought=thought)
