"""Keeping what users and tools wrote as text. A tokenizer alone would take a typed `<|im_end|>` for the end of a turn.

Before a chat template runs, each typed control token is replaced by an alias. Afterwards aliases and tokens change
places, and a copy of the tokenizer that knows its control tokens only by their aliases encodes the result.
"""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from uuid import uuid4

# DeepSeek's role marks and Qwen's `</tool_response>` are not declared special.
_TAG = re.compile(r"[<\[◁].+[>\]▷]")
_WITHIN_A_REPLY = re.compile("think|thought|tool.?(call|sep)|arg_(key|value)|python_tag", re.IGNORECASE)


class ControlTokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.ids = {token.content: id_ for id_, token in added if token.special or _TAG.fullmatch(token.content)}
        # A run may also stop at a tag that is a part of the reply, such as `</answer>`.
        self.between_turns = frozenset(
            id_
            for id_, token in added
            if token.content in self.ids
            and not _WITHIN_A_REPLY.search(token.content)
            and (token.special or not token.content.startswith("</"))
        )
        self._prefix = uuid4().hex  # so that nobody can type an alias
        self._aliases = {token: f"{self._prefix}x{id_}x" for token, id_ in self.ids.items()}
        self._tokens = re.compile("|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)")

    def at_start(self, text: str) -> int | None:
        """Return the one that the text begins with."""
        found = self._tokens.match(text)
        return self.ids[found[0]] if found else None

    def escaped(self, value: Any, is_reply: bool = False) -> Any:
        """Replace those in all of a value's texts. An assistant's reply keeps the tags of its thoughts and calls."""

        def alias(found: re.Match[str]) -> str:
            return found[0] if is_reply and _WITHIN_A_REPLY.search(found[0]) else self._aliases[found[0]]

        if isinstance(value, Mapping):
            return {self.escaped(name): self.escaped(item, is_reply) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item, is_reply) for item in value]
        return self._tokens.sub(alias, value) if isinstance(value, str) else value

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize a text. What was `escaped` gets the tokens of plain text."""
        if self._prefix not in text:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        swaps = self._aliases | {alias: token for token, alias in self._aliases.items()}
        swapped = re.sub(rf"{self._prefix}x\d+x|{self._tokens.pattern}", lambda found: swaps[found[0]], text)
        tokenizer, real_ids = self._with_aliases
        body = [real_ids.get(id_, id_) for id_ in tokenizer.encode(swapped, add_special_tokens=False).ids]
        return [*self._tokenizer.encode(""), *body] if add_special_tokens else body

    @cached_property
    def _with_aliases(self) -> tuple[Any, dict[Any, int]]:
        """Return the copy, and the real id for each of its added tokens, which it numbers anew."""
        from tokenizers import Tokenizer

        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        added = description["added_tokens"]
        for token in added:
            token["content"] = self._aliases.get(token["content"], token["content"])
        tokenizer = Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
        return tokenizer, {tokenizer.token_to_id(token["content"]): token["id"] for token in added}
