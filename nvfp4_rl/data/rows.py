"""From one row of a table to a problem."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nvfp4_rl.config.data import Source
from nvfp4_rl.data import labels
from nvfp4_rl.data.columns import Columns, cells_of, is_blank
from nvfp4_rl.data.templates import check_template_variables
from nvfp4_rl.data.text_tables import Padded
from nvfp4_rl.envs.problem import Message, Problem, Prompt, Tools, as_messages, message_from
from nvfp4_rl.errors import SettingError, UserError

_CHAT_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:')
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|average|mean|count)( \(.*\))?\s*:?", re.IGNORECASE)
_FIGURE = re.compile(r"[^a-zA-Z]*|=.*")
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's


class RowReader:
    """Turns the rows of one file into problems. An error of `problem` is that row's alone."""

    def __init__(
        self, columns: Columns, source: Source, label_policy: "LabelPolicy", is_spreadsheet: bool = False
    ) -> None:
        self._label_policy = label_policy
        self._is_spreadsheet = is_spreadsheet
        self._template = _template_of(source)
        self.prompt_names = [] if self._template else columns.choose("prompt", source.prompt_column)
        self.answer_names = columns.choose("answer", source.answer_column)
        if not self.prompt_names and not self._template:
            ways = "Name it with data.prompt_column, or build it with data.prompt_template"
            raise UserError(f"no prompt column among {columns.listed()}. {ways}.")
        if not self.answer_names and label_policy.answers != "written":
            raise UserError(f"no answer column among {columns.listed()}. Name it with data.answer_column.")
        if shared := set(self.prompt_names) & set(self.answer_names):
            raise UserError(f"'{shared.pop()}' cannot be both data.prompt_column and data.answer_column.")
        if missing := [name for name in label_policy.columns if name not in columns.names]:
            raise UserError(f"the reward asks for the column '{missing[0]}', but there are {columns.listed()}.")

    def problem(self, row: Mapping[str, Any]) -> Problem:
        cells = dict(cells_of(row))
        prompt = self._rendered(self._template, row) if self._template else self._prompt(cells)
        return Problem(prompt, self._answer(cells), row, self._tools(row), self._template_kwargs(row))

    def is_total(self, row: Mapping[str, Any]) -> bool:
        """Whether a row is a word such as "Total" and else only figures, as at the foot of a spreadsheet."""
        words = [cell for cell in map(str, row.values()) if not _FIGURE.fullmatch(cell)]
        return self._is_spreadsheet and len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))

    def _prompt(self, cells: Mapping[str, Any]) -> Prompt:
        names = [name for name in self.prompt_names if not _is_solved(cells.get(name))] or self.prompt_names
        return _agreed("prompt", names, cells, self._as_prompt, _without_outer_space)

    def _as_prompt(self, value: Any) -> Prompt:
        if isinstance(value, str) and _CHAT_AS_TEXT.match(value):  # an export wrote a chat as JSON text
            value = from_json(value)
        # Spaces around a CSV file's cell are usually padding. Around a text to complete, or code, they count.
        if isinstance(value, Padded) and (self._label_policy.verbatim or "\n" in value.written):
            return value.written
        return as_prompt(value)

    def _rendered(self, template: jinja2.Template, row: Mapping[str, Any]) -> str:
        try:
            prompt = template.render({"row": row, **row})
        except Exception as error:  # a template can call any method of a cell
            raise UserError(f"data.prompt_template fails: {error}. The columns are {', '.join(row)}.") from None
        if not prompt.strip():
            raise UserError("data.prompt_template gives an empty prompt.")
        return prompt if self._label_policy.verbatim else prompt.strip()

    def _answer(self, cells: Mapping[str, Any]) -> Any:
        may_be_absent = not self.answer_names or (
            self._label_policy.whole_rows and self._label_policy.answers == "written"
        )
        if may_be_absent and all(is_blank(cells.get(name)) for name in self.answer_names):
            return None
        return _agreed("answer", self.answer_names, cells, self._as_label, labels.meaning_of)

    def _as_label(self, value: Any) -> Any:
        is_math = self._label_policy.answers == "math"
        if is_math or self._is_spreadsheet:
            labels.check_no_spreadsheet_error(value)
        if not is_math:
            return self._plain_label(value)
        labels.check_sign_is_clear(value)
        return labels.math_label(value)

    def _tools(self, row: Mapping[str, Any]) -> Tools:
        return tools_of(row)

    def _template_kwargs(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        return template_kwargs_of(row)

    def _plain_label(self, value: Any) -> Any:
        return labels.exact_label(value) if self._label_policy.answers == "exact" else labels.as_written(value)


@dataclass(frozen=True)
class LabelPolicy:
    """What a set's reward and model want of the data.

    Attributes:
        answers: `math` and `exact` need a label that they can use. Other functions take it as `written`.
        whole_rows: rows that differ in any column are different problems. Otherwise the prompt decides.
        columns: those that the reward asks for by name.
        needs_answer: it is given the answer, so a lack of one is worth a warning.
        verbatim: the model goes on from a prompt's last character, with no chat template between.
        reader, reads_cards, merges_spellings: what earlier releases did otherwise.
    """

    answers: Literal["math", "exact", "written"] = "math"
    whole_rows: bool = False
    columns: Sequence[str] = ()
    needs_answer: bool = True
    verbatim: bool = False
    reader: type[RowReader] = RowReader
    reads_cards: bool = True
    merges_spellings: bool = False


def as_prompt(value: Any) -> Prompt:
    if labels.is_scalar(value):
        return str(value)
    if not isinstance(value, list):
        raise UserError(f"must be text or a list of messages, not {value!r:.60}.")
    messages = tuple(message_from(without_nulls(item)) for item in value)
    if messages[-1].role == "assistant":
        raise UserError("ends with the assistant's reply, which would give the answer away.")
    if not messages[-1].content.strip():
        raise UserError("ends with an empty message.")
    return messages


def tools_of(row: Mapping[str, Any]) -> Tools:
    """Return the schemas in the row's `tools` column, which may also hold anything else."""
    cell = from_json(row.get("tools"))
    listed = cell.get("tools", [cell]) if isinstance(cell, dict) else cell
    schemas = [without_nulls(from_json(tool)) for tool in tool_schemas(listed)]
    if not all(isinstance(tool, dict) and tool.keys() & {"function", "name"} for tool in schemas):
        return ()
    return tuple(map(_as_function, schemas))


def template_kwargs_of(row: Mapping[str, Any]) -> Mapping[str, Any]:
    if is_blank(cell := row.get("chat_template_kwargs")):
        return {}
    if not isinstance(variables := without_nulls(from_json(cell)), dict):
        raise UserError(f"'chat_template_kwargs' must be an object, not {cell!r:.60}.")
    check_template_variables(variables)
    return variables


def tool_schemas(cell: Any) -> list[Any]:
    """Return the items of a list, which may be written as JSON."""
    items = from_json(cell)
    return without_nulls(items) if isinstance(items, list) else []


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool
    function = {"parameters" if name in _SCHEMA_KEYS else name: value for name, value in tool.items()}
    return {"type": "function", "function": function}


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


def _without_outer_space(prompt: Prompt) -> list[Message]:
    return [Message(message.role, message.content.strip()) for message in as_messages(prompt)]


def _is_solved(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(last := value[-1], dict)
        and last.get("role") == "assistant"
    )


def from_json(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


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
    """Return a cell as a prompt template shows it: an empty one must not appear as the word None."""
    return "" if value is None else value


def without_nulls(value: Any) -> Any:
    """Drop null values at any depth, since Parquet gives each object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
