"""Between text and tokens. What the policy sampled is never tokenized again."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from nvfp4_rl.envs.math.final_answer import THOUGHT_END, THOUGHT_START, ends_in_thought
from nvfp4_rl.envs.problem import Message
from nvfp4_rl.errors import UserError

_REPLY = "\ue000reply\ue000"  # private-use characters, which no template writes


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    stop_tokens: frozenset[int]
    template: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # the model's, kept only for its exports

    @property
    def fingerprint(self) -> str:
        template = self.tokenizer.chat_template if self.template else None
        return hashlib.sha256(repr((sorted(self.tokenizer.get_vocab().items()), template)).encode()).hexdigest()

    def opening(self, messages: str | Sequence[Message]) -> list[int]:
        """Return the tokens that ask for a seat's first reply."""
        text = self._render(messages)
        return self.tokenizer.encode(text, add_special_tokens=not self.template)

    def continuation(self, messages: str | Sequence[Message], last_token: int) -> list[int]:
        """Return the tokens between a reply that ends in `last_token` and the next one."""
        earlier = [Message("user", "-"), Message("assistant", _REPLY)] if self.template else []
        text = self._render([*earlier, *_as_messages(messages)])
        if self.template and _REPLY not in text:
            raise UserError("the chat template drops earlier replies, so it cannot continue an episode.")
        tokens = self.tokenizer.encode(text.partition(_REPLY)[2] if earlier else text, add_special_tokens=False)
        return tokens[1:] if last_token in self.stop_tokens and tokens[:1] == [last_token] else tokens

    def reply(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens)

    def reply_to(self, messages: str | Sequence[Message], tokens: list[int]) -> str:
        """Return the text that an environment gets. It shows a thought that the prompt opened and nothing closed."""
        text = self.reply(tokens)
        if THOUGHT_END not in text and self._opens_thought(messages):
            return THOUGHT_START + text
        return text

    def _opens_thought(self, messages: str | Sequence[Message]) -> bool:
        """A prompt that merely mentions the tag opens nothing."""
        if self.template:
            return self._template_opens_thought
        return self._render(messages).rstrip().endswith(THOUGHT_START)

    @cached_property
    def _template_opens_thought(self) -> bool:
        return ends_in_thought(self._render(_REPLY).rpartition(_REPLY)[2])

    def _render(self, messages: str | Sequence[Message]) -> str:
        if not self.template:
            return "\n".join(message.content for message in _as_messages(messages))
        conversation = [asdict(message) for message in _as_messages(messages)]
        options = {"add_generation_prompt": True, "tokenize": False, **self.template_kwargs}
        return self.tokenizer.apply_chat_template(conversation, **options)


def byte_tokenizer() -> Any:
    """Return a tokenizer with 256 bytes and an end token: it needs no download, and takes any text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


def _as_messages(messages: str | Sequence[Message]) -> Sequence[Message]:
    return [Message("user", messages)] if isinstance(messages, str) else messages
