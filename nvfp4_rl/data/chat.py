"""Between text and tokens. What the policy sampled is never tokenized again."""

import datetime
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from nvfp4_rl.data.templates import MARK, Template
from nvfp4_rl.envs.math.final_answer import THOUGHT_END, THOUGHT_START, ends_in_thought
from nvfp4_rl.envs.problem import Message, Prompt, ToolCall, Tools, as_messages
from nvfp4_rl.errors import UserError
from nvfp4_rl.text import well_formed

# As short as it can be, since each byte is a token.
_BYTES_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    stop_tokens: frozenset[int]
    template: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # the model's, kept only for its exports
    stop_strings: Sequence[str] = ()
    today: datetime.date | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # that the tokenizer was read from, by their names

    @property
    def fingerprint(self) -> str:
        template = self.tokenizer.chat_template if self.template else None
        return hashlib.sha256(repr((sorted(self.tokenizer.get_vocab().items()), template)).encode()).hexdigest()

    @property
    def shows_tools(self) -> bool:
        return self.template and self._template.shows_tools

    def opening(self, messages: Prompt, tools: Tools = ()) -> list[int]:
        """Return the tokens that ask for a seat's first reply."""
        return self.tokenizer.encode(self._render(messages, tools), add_special_tokens=not self.template)

    def continuation(self, messages: Prompt, last_token: int) -> list[int]:
        """Return the tokens between a reply that ends in `last_token` and the next one."""
        earlier = [Message("user", "-"), Message("assistant", MARK)] if self.template else []
        text = self._render([*earlier, *as_messages(messages)])
        tokens = self.tokenizer.encode(text.partition(MARK)[2] if earlier else text, add_special_tokens=False)
        return tokens[1:] if last_token in self.stop_tokens and tokens[:1] == [last_token] else tokens

    def has_stop_string(self, tokens: list[int], start: int = 0) -> bool:
        """For a response that begins at `start`, and had none before its last token."""
        # A token has at least one byte. One more keeps a leading space, which some decoders strip.
        window = max(len(stop.encode()) for stop in self.stop_strings) + 1
        text = self._text(tokens[max(start, len(tokens) - window) :])
        return any(stop in text for stop in self.stop_strings)

    def reply(self, tokens: list[int], special_tokens: bool = True) -> str:
        """Without its end token, and without what its last token has beyond a stop string."""
        said = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        text = self._text(said, special_tokens)
        ends = [text.rindex(stop) + len(stop) for stop in self.stop_strings if stop in text]
        return text[: max(ends)] if ends and self.has_stop_string(tokens) else text

    def reply_to(self, messages: Prompt, tokens: list[int]) -> str:
        """Return the text that an environment gets. It shows a thought that the prompt opened and nothing closed."""
        text = self.reply(tokens)
        if THOUGHT_END not in text and self._opens_thought(messages):
            return THOUGHT_START + text
        return text

    def tool_calls(self, reply: str, tools: Tools, earlier_calls: int) -> tuple[ToolCall, ...]:
        """A call within a thought is only being considered."""
        if not tools or ends_in_thought(reply):
            return ()
        calls = self._template.call_format(reply.rpartition(THOUGHT_END)[2], tools)
        # Mistral's template insists on nine characters.
        return tuple(replace(call, id=f"call{number:05}") for number, call in enumerate(calls, earlier_calls))

    def save_tokenizer(self, folder: Path) -> None:
        """Its own files are copied, since older readers cannot load what this transformers would write."""
        if not self.files:
            self.tokenizer.save_pretrained(folder)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def _text(self, tokens: list[int], special_tokens: bool = True) -> str:
        """An id of a padded vocabulary must leave a mark, or the digits on its two sides would read as one number."""
        runs = groupby(tokens, self._known_tokens.__contains__)
        return "".join(
            self.tokenizer.decode(list(run), skip_special_tokens=not special_tokens) if is_known else "\ufffd"
            for is_known, run in runs
        )

    @cached_property
    def _known_tokens(self) -> frozenset[int]:
        return frozenset(self.tokenizer.get_vocab().values())

    def _opens_thought(self, messages: Prompt) -> bool:
        """A prompt that merely mentions the tag opens nothing."""
        if self.template:
            return self._template_opens_thought
        return self._render(messages).rstrip().endswith(THOUGHT_START)

    @cached_property
    def _template_opens_thought(self) -> bool:
        return ends_in_thought(self._render(MARK).rpartition(MARK)[2])

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.template_kwargs, self.today)

    def _render(self, prompt: Prompt, tools: Tools = ()) -> str:
        messages = as_messages(prompt)
        if self.template:
            return well_formed(self._template.render(messages, tools))
        if tools or any("tool_calls" in message.extra for message in messages):
            raise UserError("tools and tool_calls reach the model only with data.chat_template=true.")
        return well_formed("\n".join(message.content for message in messages))


def with_system_prompt(prompt: Prompt, system_prompt: str | None) -> Prompt:
    """A prompt's own system message follows it within one message, since many templates take only one."""
    if not system_prompt:
        return prompt
    messages = list(as_messages(prompt))
    if messages and messages[0].role == "system":
        system_prompt += f"\n\n{messages.pop(0).content}"
    return (Message("system", system_prompt), *messages)


def byte_tokenizer() -> Any:
    """Return a tokenizer with 256 bytes and an end token: it needs no download, and takes any text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=_BYTES_TEMPLATE)
