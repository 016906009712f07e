"""From one row of a table to a problem."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nvfp4_rl.config.data import Source
from nvfp4_rl.data.columns import Columns, cells_of, is_blank
from nvfp4_rl.data.text_tables import AmbiguousNumber
from nvfp4_rl.envs.math.labels import marked_result, reduced, spellings
from nvfp4_rl.envs.problem import Message, Problem, Tools, as_messages, message_from
from nvfp4_rl.errors import SettingError, UserError

_MAX_LABEL_WORDS = 8
_CHAT_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:')
_MISSING_VALUES = {"", "nan", "null", "n/a", "#n/a"}


@dataclass(frozen=True)
class Reading:
    """What a set's reward wants of the data.

    Attributes:
        answers: `math` and `exact` need a label that they can use. `reduced` is a label's result, in one spelling.
        whole_rows: rows that differ in any column are different problems. Otherwise the prompt decides.
        columns: those that the reward asks for by name.
        needs_answer: it is given the answer, so a lack of one is worth a warning.
        as_version_1: the run began with format version 1, whose list of problems it must keep.
    """

    answers: Literal["math", "exact", "reduced", "written"] = "math"
    whole_rows: bool = False
    columns: Sequence[str] = ()
    needs_answer: bool = True
    as_version_1: bool = False


class RowReader:
    """For the rows of one file. An error of `problem` is that row's alone."""

    def __init__(self, columns: Columns, source: Source, reading: Reading) -> None:
        self._reading = reading
        self._template = _template_of(source)
        self.prompt_names = [] if self._template else columns.choose("prompt", source.prompt_column)
        self.answer_names = columns.choose("answer", source.answer_column)
        if not self.prompt_names and not self._template:
            ways = "Name it with data.prompt_column, or build it with data.prompt_template"
            raise UserError(f"no prompt column among {columns.listed()}. {ways}.")
        if not self.answer_names and reading.answers in ("math", "exact"):
            raise UserError(f"no answer column among {columns.listed()}. Name it with data.answer_column.")
        if shared := set(self.prompt_names) & set(self.answer_names):
            raise UserError(f"'{shared.pop()}' cannot be both data.prompt_column and data.answer_column.")
        if missing := [name for name in reading.columns if name not in columns.names]:
            raise UserError(f"the reward asks for the column '{missing[0]}', but there are {columns.listed()}.")

    def problem(self, row: Mapping[str, Any]) -> Problem:
        cells = dict(cells_of(row))
        prompt = _rendered(self._template, row) if self._template else self._prompt(cells)
        return Problem(prompt, self._answer(cells), row, () if self._reading.as_version_1 else _tools(row.get("tools")))

    def respelled(self, problem: Problem) -> str | None:
        """Return the label as written, if the problem's answer is another text."""
        cells = dict(cells_of(problem.row))
        label = next((_as_written(cells[name]) for name in self.answer_names if not is_blank(cells.get(name))), None)
        return None if label == problem.answer else str(label)

    def _prompt(self, cells: Mapping[str, Any]) -> str | tuple[Message, ...]:
        unsolved = [name for name in self.prompt_names if not _is_solved(cells.get(name))]
        convert = _prompt if self._reading.as_version_1 else lambda value: _prompt(_messages_in(value))
        return _agreed(
            "prompt", unsolved or self.prompt_names, cells, convert, lambda prompt: tuple(as_messages(prompt))
        )

    def _answer(self, cells: Mapping[str, Any]) -> Any:
        reading = self._reading
        may_be_absent = not self.answer_names or (reading.whole_rows and reading.answers in ("reduced", "written"))
        if may_be_absent and all(is_blank(cells.get(name)) for name in self.answer_names):
            return None
        convert = {"math": _math_label, "exact": _exact_label, "reduced": _reduced_label, "written": _as_written}
        return _agreed("answer", self.answer_names, cells, convert[reading.answers], meaning_of)


def meaning_of(label: Any) -> tuple[str, ...]:
    """Equal for labels that state the same result."""
    return tuple(sorted("".join(reduced(text).split()) for text in spellings(label)))


def _agreed(
    role: str, names: Sequence[str], cells: Mapping[str, Any], convert: Callable[[Any], Any], key: Callable[[Any], Any]
) -> Any:
    filled = [name for name in names if not is_blank(cells.get(name))]
    if not filled:
        raise UserError(f"the {role} in '{names[0]}' is missing or empty.")
    values = []
    for name in filled:
        try:
            values.append(convert(cells[name]))
        except UserError as error:
            hint = f" Choose the {role} with data.{role}_column." if len(filled) > 1 else ""
            raise UserError(f"the {role} in '{name}' {error}{hint}") from None
    if any(key(value) != key(values[0]) for value in values[1:]):
        raise UserError(f"{' and '.join(map(repr, filled))} differ. Choose the {role} with data.{role}_column.")
    return values[0]


def _is_solved(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(last := value[-1], dict)
        and last.get("role") == "assistant"
    )


def _messages_in(value: Any) -> Any:
    """An export may have written a chat as JSON text."""
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _prompt(value: Any) -> str | tuple[Message, ...]:
    if _is_scalar(value):
        return str(value).strip()
    if not isinstance(value, list):
        raise UserError(f"must be text or a list of messages, not {value!r:.60}.")
    messages = tuple(message_from(_without_nulls(item)) for item in value)
    if messages[-1].role == "assistant":
        raise UserError("ends with the assistant's reply, which would give the answer away.")
    if not messages[-1].content.strip():
        raise UserError("ends with an empty message.")
    return messages


def _template_of(source: Source) -> jinja2.Template | None:
    text = source.prompt_template
    if text is None:
        return None
    if "{{" not in text:
        raise SettingError(source.key("prompt_template"), "it shows no column. Write one as {{ question }}.")
    environment = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=_shown)
    try:
        return environment.from_string(text)
    except jinja2.TemplateSyntaxError as error:
        raise SettingError(source.key("prompt_template"), f"line {error.lineno} is not Jinja: {error}.") from None


def _shown(value: Any) -> Any:
    """An empty cell must not appear as the word None."""
    return "" if value is None else value


def _rendered(template: jinja2.Template, row: Mapping[str, Any]) -> str:
    try:
        prompt = template.render({"row": row, **row}).strip()
    except Exception as error:  # a template can call any method of a cell
        raise UserError(f"data.prompt_template fails: {error}. The columns are {', '.join(row)}.") from None
    if not prompt:
        raise UserError("data.prompt_template gives an empty prompt.")
    return prompt


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | Decimal) and not isinstance(value, bool)


def _as_written(value: Any) -> Any:
    return str(value) if _is_scalar(value) else value


def _exact_label(value: Any) -> str | list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(map(_is_scalar, items)):
        raise UserError(f"must be a number, a text or a list of those, not {value!r:.60}.")
    texts = [str(item) for item in items]
    return texts if len(texts) > 1 else texts[0]


def _math_label(value: Any) -> str | list[str]:
    label = _exact_label(value)
    if isinstance(value, list) and not all(isinstance(item, str) for item in value) and len(value) > 1:
        raise UserError(f"is {value!r:.60}, which may be one tuple or several answers. Write it or them as text.")
    _check_stated(value, spellings(label))
    if any(map(_is_worked_text, spellings(label))):
        raise UserError(
            f"is worked text with no '#### ' or \\boxed{{}} result: {label!r:.60}. "
            "Name the column of final answers with data.answer_column."
        )
    return label


def _reduced_label(value: Any) -> Any:
    """What has no result to be reduced to stays as it is."""
    single = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not _is_scalar(single) or _is_worked_text(str(single)):
        return _as_written(value)
    _check_stated(single, [str(single)])
    return reduced(str(single))


def _check_stated(value: Any, texts: Sequence[str]) -> None:
    if isinstance(value, AmbiguousNumber):
        raise UserError(
            f"is '{value}', and in a file with semicolons that comma may be a decimal point. "
            "Write numbers as 1234.5 and lists as '1, 2'."
        )
    if all(marked_result(text).casefold() in _MISSING_VALUES for text in texts):
        raise UserError("is missing or empty.")


def _is_worked_text(label: str) -> bool:
    return len(re.findall(r"(?<![\\{\w])[^\W\d_]{2,}", marked_result(label))) > _MAX_LABEL_WORDS


def _tools(cell: Any) -> Tools:
    """A column of that name may hold anything, and only schemas count."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if not isinstance(cell, list) or not all(
        isinstance(t, dict) and t.keys() & {"function", "parameters"} for t in cell
    ):
        return ()
    return tuple(
        tool if "function" in tool else {"type": "function", "function": tool} for tool in _without_nulls(cell)
    )


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
