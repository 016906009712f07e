"""Loads prompts and their answers from the data sets that people already have."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from nvfp4_rl.data.columns import choose_columns
from nvfp4_rl.data.sources import find_files
from nvfp4_rl.data.tables import Row, read_rows
from nvfp4_rl.data.text_tables import AmbiguousNumber
from nvfp4_rl.envs.math.final_answer import find_boxes
from nvfp4_rl.envs.math.numerals import plain_numeral
from nvfp4_rl.envs.problem import Message, Problem
from nvfp4_rl.errors import UserError

logger = logging.getLogger(__name__)

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_LABEL_WORDS = 8
_MISSING_VALUES = {"", "nan", "null", "n/a", "#n/a"}


def load_problems(
    source: str,
    *,
    split: Literal["train", "test"] = "train",
    subset: str | None = None,
    revision: str | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
) -> list[Problem]:
    """Return the distinct problems of a file, a folder or a hub data set, in the order of first appearance.

    Repeats, and prompts whose labels disagree, are removed with a warning.
    """
    rows = 0
    # For each prompt, the first problem with each label and where it was found.
    by_prompt: dict[object, dict[str, tuple[Problem, str]]] = {}
    for path in find_files(source, split, subset, revision):
        for problem, row in _read_problems(path, prompt_column, answer_column):
            rows += row.copies
            labels = by_prompt.setdefault(_ignoring_whitespace(problem.prompt), {})
            labels.setdefault("".join(problem.answer.split()), (problem, f"{path.name}, {row.place}"))
    if not rows:
        raise UserError(f"{source} has no rows.")
    if repeats := rows - len(by_prompt):
        logger.warning(f"{source}: removed {repeats:,} of {rows:,} rows, which repeat an earlier prompt.")

    groups = [list(labels.values()) for labels in by_prompt.values()]
    if conflicts := [group for group in groups if len(group) > 1]:
        example = " but ".join(f"{problem.answer!r} ({place})" for problem, place in conflicts[0][:2])
        count = f"{len(conflicts):,} of {len(groups):,} prompts"
        if len(conflicts) == len(groups):
            raise UserError(f"{source}: every prompt has conflicting labels, such as {example}.")
        logger.warning(f"{source}: removed {count}, which have conflicting labels, such as {example}.")
    return [group[0][0] for group in groups if len(group) == 1]


def _read_problems(path: Path, prompt_column: str | None, answer_column: str | None) -> Iterator[tuple[Problem, Row]]:
    columns: dict[str, list[str]] = {}

    def choose(names: Sequence[str]) -> list[str]:
        columns.update(choose_columns(names, prompt_column, answer_column))
        return columns["prompt"] + columns["answer"]

    def read[T](row: Row, role: str, convert: Callable[[Any, str], T]) -> T:
        names = columns[role]
        values = {convert(row.cells[name], f"{row.place}: the {role} in '{name}'") for name in names}
        if len(values) > 1:
            listed = " and ".join(map(repr, names))
            raise UserError(f"{row.place}: {listed} differ. Choose the {role} with data.{role}_column.")
        return values.pop()

    try:
        for row in read_rows(path, choose):
            yield Problem(read(row, "prompt", _prompt), read(row, "answer", _label)), row
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _prompt(value: Any, subject: str) -> str | tuple[Message, ...]:
    if isinstance(value, str):
        value = value.strip()
    if value in (None, "", []):
        raise UserError(f"{subject} is missing or empty.")
    if isinstance(value, str):
        return str(value)
    if not isinstance(value, list):
        raise UserError(f"{subject} must be text or a list of messages, not {value!r:.60}.")
    messages = tuple(_message(item, subject) for item in value)
    if messages[-1].role == "assistant":
        raise UserError(f"{subject} ends with the assistant's reply, which would give the answer away.")
    if not messages[-1].content.strip():
        raise UserError(f"{subject} ends with an empty message.")
    return messages


def _message(item: Any, subject: str) -> Message:
    fields = {str(name).casefold(): value for name, value in item.items()} if isinstance(item, dict) else {}
    match fields:
        case {"role": str(role), "content": str(content)}:
            # Chat templates pass over a message whose role they do not know.
            if role.lower() not in _ROLES:
                raise UserError(f"{subject} has the role {role!r:.60}, not one of {', '.join(_ROLES)}.")
            return Message(role.lower(), content)
    raise UserError(f"{subject} has a message without text for 'role' and 'content': {item!r:.60}.")


def _label(value: Any, subject: str) -> str:
    """Return the result alone, from a number, a short answer or a worked solution."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, AmbiguousNumber):
        raise UserError(
            f"{subject} is '{value}', and in a file with semicolons that comma may be a decimal point. "
            "Write numbers as 1234.5 and lists as '1, 2'."
        )
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | None):
        raise UserError(f"{subject} must be one number or text, not {value!r:.60}.")
    text = "" if value is None else str(value).strip()
    if boxes := find_boxes(text):
        text = boxes[-1].content
    elif "####" in text:
        text = text.rpartition("####")[2].strip()
    if text.casefold() in _MISSING_VALUES:
        raise UserError(f"{subject} is missing or empty.")
    if len(re.findall(r"(?<![\\{\w])[^\W\d_]{2,}", text)) > _MAX_LABEL_WORDS:
        raise UserError(
            f"{subject} is worked text with no '#### ' or \\boxed{{}} result: {text!r:.60}. "
            "Name the column of final answers with data.answer_column."
        )
    return plain_numeral(text) or text


def _ignoring_whitespace(prompt: str | tuple[Message, ...]) -> tuple[tuple[str, str], ...]:
    messages = (Message("user", prompt),) if isinstance(prompt, str) else prompt
    return tuple((message.role, " ".join(message.content.split())) for message in messages)
