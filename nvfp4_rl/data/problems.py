"""Loads the distinct problems of the data sets that people already have."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nvfp4_rl.config.data import Source, names_a_function
from nvfp4_rl.data.columns import ANSWER_NAMES, PROMPT_NAMES, Columns, fold, is_blank
from nvfp4_rl.data.labels import meaning_of
from nvfp4_rl.data.problem_functions import generated_rows
from nvfp4_rl.data.rows import LabelPolicy, RowReader
from nvfp4_rl.data.sources import find_files
from nvfp4_rl.data.tables import Row, is_spreadsheet, read_rows
from nvfp4_rl.envs.math.labels import marked_result, spellings
from nvfp4_rl.envs.problem import Problem, Prompt, as_messages
from nvfp4_rl.errors import SettingError, UserError

_FIRST_ROWS = 100
_MAX_UNUSABLE_SHARE = 0.05  # beyond it, the columns are probably not what they seem

logger = logging.getLogger(__name__)


class _Found(NamedTuple):
    problem: Problem
    place: str
    copies: int


def load_problems(source: Source, label_policy: LabelPolicy, evaluating: bool = False) -> list[Problem]:
    """Return them in the order of first appearance. What is left out is counted in a warning."""
    if names_a_function(source.path):
        found = _read(Path(source.path), lambda: generated_rows(source, evaluating), source, label_policy)
    else:
        files = find_files(source, evaluating, read_card=label_policy.reads_cards)
        found = [each for path in files for each in _read_file(path, source, label_policy)]
    if not found:
        raise UserError(f"{source.path} has no rows.")
    rows = sum(each.copies for each in found)
    alike: dict[object, list[_Found]] = {}
    for each in found:
        problem = each.problem
        shown = prompt_key(problem.prompt), digest([problem.tools, problem.template_kwargs])
        key = digest(problem.row) if label_policy.whole_rows else shown
        alike.setdefault(key, []).append(each)
    if repeats := rows - len(alike):
        what = "row" if label_policy.whole_rows else "prompt"
        logger.warning(f"{source.path}: removed {repeats:,} of {rows:,} rows, which repeat an earlier {what}.")
    return _without_conflicts(list(alike.values()), source, label_policy)


def check_columns(source: Source, label_policy: LabelPolicy, evaluating: bool) -> None:
    """Raise what `load_problems` would about a local set's columns. If they are right, it reads only a few rows."""
    path = find_files(source, evaluating, label_policy.reads_cards)[0]
    try:
        if first := [row.cells for row in islice(read_rows(path), _FIRST_ROWS)]:
            label_policy.reader(Columns(first), source, label_policy)
    except UserError:
        _read_file(path, source, label_policy)  # later rows may have the column


def prompt_key(prompt: Prompt) -> tuple[tuple[str, str, str], ...]:
    """Return a key that is equal for prompts that differ in whitespace, or in being text or one message."""
    return tuple(
        (message.role, " ".join(message.content.split()), str(message.extra.get("tool_calls", "")))
        for message in as_messages(prompt)
    )


def report_unusable(first_fault: str, unusable: int, total: int) -> None:
    """Warn of a few unusable rows, and refuse more."""
    if unusable > _MAX_UNUSABLE_SHARE * total:
        raise UserError(f"{first_fault} Unusable rows: {unusable:,} of {total:,}.")
    logger.warning(f"Left out {unusable:,} of {total:,} rows, which are unusable. The first is {first_fault}")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()


def _read_file(path: Path, source: Source, label_policy: LabelPolicy) -> list[_Found]:
    return _read(path, lambda: read_rows(path, lambda name: _matters(name, source, label_policy)), source, label_policy)


def _read(path: Path, read: Callable[[], Iterable[Row]], source: Source, label_policy: LabelPolicy) -> list[_Found]:
    try:
        rows = list(read())
        if not rows:
            return []
        columns = Columns([row.cells for row in rows])
        reader = label_policy.reader(columns, source, label_policy, is_spreadsheet(path))
    except SettingError:
        raise
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except MemoryError:
        raise UserError(f"{path}: its rows do not fit into this process's memory.") from None
    while rows and reader.is_total(rows[-1].cells):
        logger.warning(f"{path}: left out {rows.pop().place}, which is a row of totals.")
    found = []
    faults = []
    for row in rows:
        try:
            found.append(_Found(reader.problem(row.cells), f"{path.name}, {row.place}", row.copies))
        except UserError as error:
            faults.append((f"{path}: {row.place}: {error}", row.copies))
    if faults:
        report_unusable(faults[0][0], sum(copies for _, copies in faults), sum(row.copies for row in rows))
    _warn_of_surprises(path, columns, reader, [each.problem for each in found], label_policy)
    return found


def _matters(column: str, source: Source, label_policy: LabelPolicy) -> bool:
    """Whether rows that differ in this column may be different problems."""
    if label_policy.whole_rows or source.prompt_template:
        return True
    recognized = [name for group in PROMPT_NAMES + ANSWER_NAMES for name in group]
    names = filter(None, [*recognized, "tools", "chat_template_kwargs", source.prompt_column, source.answer_column])
    return any(f"{fold(column)}.".startswith(f"{fold(name)}.") for name in names)


def _warn_of_surprises(
    path: Path, columns: Columns, reader: RowReader, problems: Sequence[Problem], label_policy: LabelPolicy
) -> None:
    if parts := [
        name for name in columns.parts_of_a_question() if reader.prompt_names and name not in reader.prompt_names
    ]:
        logger.warning(
            f"{path}: the model sees '{reader.prompt_names[0]}', but not {', '.join(map(repr, parts))}. "
            "If the questions need that, build them with data.prompt_template."
        )
    if not reader.answer_names and label_policy.needs_answer:
        logger.warning(
            f"Warning: {path}: no answer column among {columns.listed()}, so the reward gets None. "
            "If there is one, name it with data.answer_column."
        )
    elif label_policy.needs_answer and (blank := sum(problem.answer is None for problem in problems)):
        logger.warning(f"{path}: {blank:,} of {len(problems):,} rows have no answer, so the reward gets None.")
    if unread := [each.row["tools"] for each in problems if not (each.tools or _says_none(each.row.get("tools")))]:
        logger.warning(
            f"{path}: in {len(unread):,} of {len(problems):,} rows the model does not see 'tools', "
            f"which is no list of JSON schemas: {unread[0]!r:.100}."
        )


def _says_none(cell: Any) -> bool:
    return is_blank(cell) or cell in ("[]", "null")


def _without_conflicts(groups: list[list[_Found]], source: Source, label_policy: LabelPolicy) -> list[Problem]:
    """Keep one problem of each group of repeats, or none if its labels disagree."""
    kept = []
    conflicts = []
    for first, *others in groups:
        label = _label_key(first.problem.answer, label_policy) if others else None
        if differing := [other for other in others if _label_key(other.problem.answer, label_policy) != label]:
            conflicts.append(
                " but ".join(f"{each.problem.answer!r:.60} ({each.place})" for each in (first, differing[0]))
            )
        else:
            kept.append(first.problem)
    if not kept:
        raise UserError(
            f"{source.path}: every prompt has conflicting labels, such as {conflicts[0]}. If other columns tell the "
            "problems apart, show them with data.prompt_template, or let the reward take `row`."
        )
    if conflicts:
        count = f"{len(conflicts):,} of {len(groups):,} prompts"
        logger.warning(f"{source.path}: removed {count}, which have conflicting labels, such as {conflicts[0]}.")
    return kept


def _label_key(label: Any, label_policy: LabelPolicy) -> object:
    if label_policy.answers == "exact":
        return sorted(map(marked_result, spellings(label)))
    return label if label_policy.answers == "written" and not label_policy.merges_spellings else meaning_of(label)
