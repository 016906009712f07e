"""The tags that chat formats put around a model's reasoning, and where a text stands among them."""

import re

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


def ends_in_thought(text: str) -> bool:
    return open_thought(text) is not None


def open_thought(text: str) -> str | None:
    """Return the opening tag of the thought that the text ends within."""
    return _scan_thoughts(text)[0]


def after_thought(text: str) -> str:
    """Return what follows the last closed thought, or nothing if the text ends within one."""
    opening, closed_at = _scan_thoughts(text)
    return "" if opening else text[closed_at:]


def _scan_thoughts(text: str) -> tuple[str | None, int]:
    """Return the tag of the thought that stays open, and where the last closed one ends.

    Only its own end tag closes a thought. But a text may begin within one that its prompt opened, and only quote a tag.
    """
    opening, closed_at, may_be_quoted = None, 0, False
    opened = set()
    for tag in _THOUGHT_TAG.finditer(text):
        its_opening = _THOUGHT_OPENINGS.get(tag[0], tag[0].replace("/", ""))
        if its_opening == tag[0]:
            opened.add(its_opening)
            if not opening:
                opening, may_be_quoted = its_opening, not closed_at and bool(text[: tag.start()].strip())
        elif opening in (None, its_opening) or (may_be_quoted and its_opening not in opened):
            opening, closed_at = None, tag.end()
    return opening, closed_at
