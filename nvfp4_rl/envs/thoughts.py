"""The tags that chat formats put around a model's reasoning, and where a text stands among them."""

import re
from typing import NamedTuple

# The end tags that are not their opening tag with a slash.
_THOUGHT_OPENINGS = {
    "<|end_of_thought|>": "<|begin_of_thought|>",
    "<|END_THINKING|>": "<|START_THINKING|>",
    "<|inner_suffix|>": "<|inner_prefix|>",
    "<end_working_out>": "<start_working_out>",
    "<channel|>": "<|channel>thought",
    "<|channel|>final<|message|>": "<|channel|>analysis<|message|>",
}
_THOUGHT_TAG = re.compile(
    r"</?(?i:(?:\w{1,20}[:_])?(?:think(?:ing)?|thoughts?|reasoning|scratchpad))>"
    r"|\[/?(?:THINK(?:ING)?|THOUGHT)\]|\u25c1/?think\u25b7|"
    + "|".join(re.escape(tag) for tags in _THOUGHT_OPENINGS.items() for tag in tags)
)


class Thought(NamedTuple):
    start: int
    end: int
    text: str  # without its tags


class Thoughts:
    """Finds the thoughts of a text, from left to right.

    Only its own end tag closes a thought. But a text may begin within one that its prompt opened, and only quote a tag.
    """

    def __init__(self, text: str) -> None:
        self.closed: list[Thought] = []
        self.opening: re.Match[str] | None = None  # the tag of the one that is open
        self._text = text
        self._place = 0
        self._opened: set[str] = set()
        self._may_be_quoted = False

    @property
    def closed_at(self) -> int:
        return self.closed[-1].end if self.closed else 0

    def read_to(self, end: int) -> None:
        for tag in _THOUGHT_TAG.finditer(self._text, self._place, end):
            its_opening = _THOUGHT_OPENINGS.get(tag[0], tag[0].replace("/", ""))
            if its_opening == tag[0]:
                self._opened.add(its_opening)
                if not self.opening:
                    self.opening = tag
                    self._may_be_quoted = not self.closed and bool(self._text[: tag.start()].strip())
            elif self.opening and self.opening[0] == its_opening:
                self._close(*self.opening.span(), tag)
            elif not self.opening or (self._may_be_quoted and its_opening not in self._opened):
                self._close(self.closed_at, self.closed_at, tag)
        self._place = end

    def skip_to(self, end: int) -> None:
        """Pass over a part in which tags are only text."""
        self._place = end

    def all(self) -> list[Thought]:
        """Read the rest, and return the thoughts, with one that the text ends within."""
        self.read_to(len(self._text))
        if not self.opening:
            return self.closed
        return [*self.closed, Thought(self.opening.start(), len(self._text), self._text[self.opening.end() :])]

    def _close(self, start: int, text_start: int, tag: re.Match[str]) -> None:
        self.closed.append(Thought(start, tag.end(), self._text[text_start : tag.start()]))
        self.opening = None


def ends_in_thought(text: str) -> bool:
    return open_thought(text) is not None


def open_thought(text: str) -> str | None:
    """Return the opening tag of the thought that the text ends within."""
    thoughts = Thoughts(text)
    thoughts.read_to(len(text))
    return thoughts.opening[0] if thoughts.opening else None


def after_thought(text: str) -> str:
    """Return what follows the last closed thought, or nothing if the text ends within one."""
    thoughts = Thoughts(text).all()
    rest = text[thoughts[-1].end :] if thoughts else text
    return "" if "<|channel|>" in rest else rest  # of gpt-oss's channels, only the final one is an answer
