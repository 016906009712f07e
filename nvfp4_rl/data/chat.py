"""Between text and tokens. What the policy sampled is never tokenized again."""

import datetime
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from nvfp4_rl.data import harmony
from nvfp4_rl.data.control_tokens import ControlTokens
from nvfp4_rl.data.history import calls_of
from nvfp4_rl.data.replies import read_reply
from nvfp4_rl.data.templates import MARK, Template
from nvfp4_rl.data.turns import text_after_reply
from nvfp4_rl.envs.problem import Message, Prompt, Reply, Tools, as_messages
from nvfp4_rl.envs.thoughts import ends_in_thought, open_thought
from nvfp4_rl.errors import UserError
from nvfp4_rl.text import well_formed

type Variables = Mapping[str, Any] | None  # a problem's own, for the chat template

# As short as it can be, since each byte is a token.
_BYTES_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_PIECE_CHARACTERS = 1 << 16  # a tokenizer needs some 200 bytes for each character that it is given at once
_TOKENS_FOR_A_CUT = 64  # at most, beside those of the uncut text


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    stop_tokens: frozenset[int]
    template: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # the model's, kept only for its exports
    stop_strings: Sequence[str] = ()
    stop_in_thoughts: bool = False
    today: datetime.date | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # that the tokenizer was read from, by their names

    @property
    def fingerprint(self) -> str:
        template = self.tokenizer.chat_template if self.template else None
        return hashlib.sha256(repr((sorted(self.tokenizer.get_vocab().items()), template)).encode()).hexdigest()

    @property
    def shows_tools(self) -> bool:
        return self.template and self._template.shows_tools

    @property
    def ends_of_turn(self) -> set[int]:
        """The control tokens that the template writes after a reply. A base model does not list them as end tokens."""
        if self._is_harmony:
            return {self._control.ids[each] for each in (harmony.CALL, harmony.RETURN)}
        if self.template:
            with suppress(UserError):  # it takes no second turn
                question, reply = Message("user", "-"), Message("assistant", "-")
                token = self._control.at_start(self._after_reply([question, reply], [question], (), None).lstrip())
                return set() if token is None else {token}
        return set()

    def opening(
        self, messages: Prompt, tools: Tools = (), variables: Variables = None, limit: int | None = None
    ) -> list[int]:
        """Return the tokens that ask for a seat's first reply. Of more than `limit`, it may return only a part."""
        return self._encode(self._render(messages, tools, variables), not self.template, limit)

    def opened_thought(self, messages: Prompt, tools: Tools = (), variables: Variables = None) -> str:
        """Return the tag of the thought within which the reply begins, or nothing. Mentioning a tag opens none."""
        if not self.template:
            text = self._render(messages).rstrip()
            tag = open_thought(text) or ""
            return tag if text.endswith(tag) else ""
        return _thought_after_mark(self._render(_marked(as_messages(messages)), tools, variables))

    def continued(
        self,
        tokens: list[int],
        earlier: Sequence[Message],
        said: Sequence[Message],
        tools: Tools = (),
        variables: Variables = None,
        limit: int | None = None,
    ) -> tuple[list[int], str]:
        """Add what is `said` to the tokens of a chat that ends with a reply. Return those, and the opened thought."""
        if not self.template:
            return self._joined(tokens, self._render(said), limit), self.opened_thought(said)
        text = self._after_reply(earlier, said, tools, variables)
        thought = ""
        if ends_in_thought(text):  # which may be only what was said
            thought = _thought_after_mark(self._after_reply(earlier, _marked(said), tools, variables))
        return self._joined(tokens, text, limit), thought

    def demonstrated(self, messages: Sequence[Message], tools: Tools, variables: Variables) -> tuple[str, str]:
        """Return the text that asks for a chat's last message, and that reply as the policy would have to write it.

        Both are for `encode_after`. The reply ends with the token that ends a turn.
        """
        *earlier, reply = messages
        if not self.template:
            end = self.tokenizer.eos_token
            texts = [self._render([each]) + (end if each.role == "assistant" else "\n") for each in messages]
            return "".join(texts[:-1]).removesuffix("\n"), texts[-1]
        escaped = self._control.escaped
        asking = self._render(earlier, tools, variables)
        whole_chat = {**escaped(variables or {}), "add_generation_prompt": False}
        whole = well_formed(self._template.render(messages, escaped(tools), whole_chat))
        if not whole.startswith(asking):
            raise UserError(
                f"the chat template asks for a reply with {asking[-40:]!r}, which it leaves out when it writes that "
                "reply. If this opens a thought, give the reply its 'reasoning_content', or set chat_template_kwargs."
            )
        written = whole[len(asking) :]
        if ends := [written.index(end) + len(end) for end in self._end_tokens if end in written]:
            return asking, written[: min(ends)]
        # GLM's templates end a turn by beginning the next.
        answer = Message("tool" if calls_of(reply) else "user", "-")
        following = self._after_reply(messages, [answer], tools, variables).lstrip()
        return asking, written + next(filter(following.startswith, self._end_tokens), self.tokenizer.eos_token)

    def as_sampled(self, reply: str) -> list[int]:
        """Return the tokens of a whole reply of our own, whose control tokens are real ones."""
        if self._is_harmony:
            return self.tokenizer.encode(f"{harmony.FINAL}{reply}{harmony.RETURN}", add_special_tokens=False)
        return [*self.tokenizer.encode(reply, add_special_tokens=False), self.tokenizer.eos_token_id]

    def encode_after(self, before: str, text: str) -> list[int]:
        """Tokenize a part of a chat. Some tokenizers would add a space to it, if it stood alone."""
        if not before:
            return self._encode(text, not self.template, None)
        head, both = (self._encode(each, False, None) for each in (before, before + text))
        return both[len(head) :] if both[: len(head)] == head else self._encode(text, False, None)

    def check_reads_calls(self) -> None:
        if not self._template.call_format:
            raise UserError(
                "the model writes tool calls in a format that is not supported. "
                "Describe the tools in the prompt, and read the calls from the reply's text."
            )

    def with_stop_strings(self, more: Sequence[str]) -> "Chat":
        other = copy(self)  # `replace` would lose what is cached
        object.__setattr__(other, "stop_strings", (*self.stop_strings, *more))
        return other

    def has_stop_string(self, tokens: list[int], start: int = 0, thought: str = "") -> bool:
        """Whether the last token of a response completes one. It begins at `start`, within the `thought`."""
        # A token has at least one byte. One more keeps a leading space, which some decoders strip.
        window = tokens[max(start, len(tokens) - max(len(stop.encode()) for stop in self.stop_strings) - 1) :]
        recent = self._text(window)
        stops = [stop for stop in self.stop_strings if stop in recent]
        if not stops or self.stop_in_thoughts:
            return bool(stops)
        earlier = self._text(window[:-1])
        stops = [stop for stop in stops if recent.rfind(stop) > earlier.rfind(stop)]  # not one that was passed over
        text = thought + self._text(tokens[start:]) if stops else ""
        befores = [(text.rpartition(stop)[0], stop) for stop in stops]
        return any(not (ends_in_thought(before) and ends_in_thought(before + stop)) for before, stop in befores)

    def reply(self, tokens: list[int], thought: str = "", special_tokens: bool = True) -> str:
        """Return a response's text, without its end token or what its last token has beyond a stop string.

        It shows a `thought` that the prompt opened and nothing closed.
        """
        text = self._said(tokens, thought, special_tokens)
        if thought and ends_in_thought(thought + (text if special_tokens else self._said(tokens, thought))):
            return thought + text
        return text

    def read(self, tokens: list[int], thought: str = "", tools: Tools = (), earlier_calls: int = 0) -> Reply:
        """Return a response's text with its parts. Its calls are numbered from `earlier_calls`."""
        text = self._said(tokens, thought)
        if self._is_harmony:
            return harmony.read_harmony(text, tools, earlier_calls)
        return read_reply(text, thought, self._template.call_format if tools else None, tools, earlier_calls)

    def save_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer to a folder.

        Its own files are copied, since older readers cannot load what this transformers would write.
        """
        if not self.files:
            self.tokenizer.save_pretrained(folder)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def _said(self, tokens: list[int], thought: str, special_tokens: bool = True) -> str:
        text = self._text(tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens, special_tokens)
        ends = [text.rindex(stop) + len(stop) for stop in self.stop_strings if stop in text]
        return text[: max(ends)] if ends and self.has_stop_string(tokens, thought=thought) else text

    def _text(self, tokens: list[int], special_tokens: bool = True) -> str:
        """Decode tokens.

        An id of a padded vocabulary must leave a mark, or the digits on its two sides would read as one number.
        """
        runs = groupby(tokens, self._known_tokens.__contains__)
        return "".join(
            self.tokenizer.decode(list(run), skip_special_tokens=not special_tokens) if is_known else "\ufffd"
            for is_known, run in runs
        )

    @cached_property
    def _is_harmony(self) -> bool:
        return (
            self.template
            and self._control.ids.keys() >= harmony.TOKENS
            and harmony.CALL in str(self.tokenizer.chat_template)
        )

    @cached_property
    def _known_tokens(self) -> frozenset[int]:
        return frozenset(self.tokenizer.get_vocab().values())

    @cached_property
    def _end_tokens(self) -> list[str]:
        return [text for text, token in self._control.ids.items() if token in self.stop_tokens]

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self.tokenizer)

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.template_kwargs, self.today, self._escaped)

    def _render(self, prompt: Prompt, tools: Tools = (), variables: Variables = None) -> str:
        escaped = self._control.escaped
        messages = as_messages(prompt)
        if self.template:
            self._template.check_all_show(messages, bool(tools))
            return well_formed(self._template.render(messages, escaped(tools), escaped(variables or {})))
        if tools or any("tool_calls" in message.extra for message in messages):
            raise UserError("tools and tool_calls reach the model only with data.chat_template=true.")
        return well_formed("\n".join(self._escaped(message).content for message in messages))

    def _after_reply(
        self, earlier: Sequence[Message], said: Sequence[Message], tools: Tools, variables: Variables
    ) -> str:
        escaped = self._control.escaped
        return well_formed(text_after_reply(self._template, earlier, said, escaped(tools), escaped(variables or {})))

    def _joined(self, tokens: list[int], text: str, limit: int | None) -> list[int]:
        """Append the text that follows a reply. One token ends the turn, and that is the template's."""
        last = tokens[-1]
        has_stopped = last in self.stop_tokens
        first = self._control.at_start(text.lstrip()) if self.template and has_stopped else None
        # Some of DeepSeek's templates forget to end a turn that has one call.
        is_forgotten = last == self.tokenizer.eos_token_id and first not in self.stop_tokens
        if first is not None and (first == last or (last in self._control.between_turns and not is_forgotten)):
            return tokens[:-1] + self._encode(text.lstrip(), False, limit)
        following = self._encode(text, False, limit)
        return tokens + (following[1:] if has_stopped and following[:1] == [last] else following)

    def _escaped(self, message: Message) -> Message:
        """Make text of its control tokens. Without a template, prompts come rendered, and only a tool's are text."""
        if not self.template and message.role != "tool":
            return message
        is_reply = message.role == "assistant"
        message = harmony.as_harmony(message) if self._is_harmony else message
        return Message(message.role, *self._control.escaped([message.content, message.extra], is_reply=is_reply))

    def _encode(self, text: str, add_special_tokens: bool, limit: int | None) -> list[int]:
        if limit is not None and len(text) > _PIECE_CHARACTERS:
            tokens: list[int] = []
            for cuts, start in enumerate(range(0, len(text), _PIECE_CHARACTERS), 1):
                tokens += self._control.encode(text[start : start + _PIECE_CHARACTERS], False)
                if len(tokens) > limit + cuts * _TOKENS_FOR_A_CUT:
                    return tokens
        return self._control.encode(text, add_special_tokens)


def _marked(messages: Sequence[Message]) -> list[Message]:
    return [*messages[:-1], *(replace(last, content=last.content + MARK) for last in messages[-1:])]


def _thought_after_mark(text: str) -> str:
    return open_thought(text.rpartition(MARK)[2]) or ""


def with_system_prompt(prompt: Prompt, system_prompt: str | None) -> Prompt:
    """Put the system prompt first.

    A prompt's own system message follows it within one message, since many templates take only one.
    """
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
