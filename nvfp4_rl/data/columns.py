"""Decides which columns hold the prompt and the answer. A nested field has a dotted name."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nvfp4_rl.errors import UserError, did_you_mean

# The first group with a match decides. Several matches within a group must agree on every row.
PROMPT_NAMES = [("prompt",), ("messages", "problem", "question")]
# `solution` comes last because it is often worked text beside a short answer.
ANSWER_NAMES = [("reward_model.ground_truth",), ("final_answer",), ("answer", "label", "ground_truth"), ("solution",)]
# Without these, a question may make no sense.
_PARTS_OF_A_QUESTION = {"options", "choices", "answer_choices", "body", "context", "passage", "table", "starter_code"}
_PARTS_OF_A_QUESTION |= {"input", "story", "article", "paragraph", "image", "images", "documents"}
_PARTS_OF_A_QUESTION |= {"system", "system_prompt", "instruction", "functions", "enable_thinking", "reasoning_effort"}
_LETTERED_OPTIONS = (
    {"a", "b", "c"},
    {"option_a", "option_b"},
    {"opa", "opb"},
    {"choice_a", "choice_b"},
    {"option1", "option2"},
    {"choice1", "choice2"},
)


def fold(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def is_prompt_name(name: str) -> bool:
    return any(fold(name) in group for group in PROMPT_NAMES)


def cells_of(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from cells_of(value, f"{prefix}{name}.")


def is_blank(value: Any) -> bool:
    return value is None or value == [] or value != value or (isinstance(value, str) and not value.strip())  # or NaN


class Columns:
    """A table's names, and in how many of its rows each has a value."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._rows = len(rows)
        self._filled: Counter[str] = Counter()
        for row in rows:
            for name, value in cells_of(row):
                self._filled[name] += not is_blank(value)
        self.names = list(self._filled)

    def choose(self, role: str, requested: str | None) -> list[str]:
        """Return the table's own names for the prompt or the answer. Only a requested one must exist."""
        if requested is not None:
            matches = [requested] if requested in self.names else self._matching([fold(requested)])
            if not matches:
                hint = did_you_mean(requested, self.names)
                raise UserError(f"data.{role}_column is '{requested}', but the columns are {self.listed()}.{hint}")
            return matches
        groups = [
            names for group in (PROMPT_NAMES if role == "prompt" else ANSWER_NAMES) if (names := self._matching(group))
        ]
        # A column that most rows leave empty belongs to another part of a merged set.
        full = [names for names in groups if 2 * sum(self._filled[name] for name in names) > self._rows]
        return next(iter(full or groups), [])

    def parts_of_a_question(self) -> list[str]:
        folded = {fold(name): name for name in self.names if self._filled[name]}
        lettered = {name for options in _LETTERED_OPTIONS if options <= folded.keys() for name in options}
        return [name for key, name in folded.items() if key in _PARTS_OF_A_QUESTION | lettered]

    def listed(self) -> str:
        return ", ".join(f"{name!r:.60}" for name in self.names[:40]) or "none"

    def _matching(self, folded_names: Sequence[str]) -> list[str]:
        return [name for name in self.names if fold(name) in folded_names]
