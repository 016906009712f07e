"""From the rows of an SFT data set to chats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nvfp4_rl.config.data import Source
from nvfp4_rl.data.columns import fold, is_blank
from nvfp4_rl.data.labels import is_scalar
from nvfp4_rl.data.problems import digest, report_unusable
from nvfp4_rl.data.rows import from_json, template_kwargs_of, tools_of, without_nulls
from nvfp4_rl.data.sources import find_files
from nvfp4_rl.data.tables import read_rows
from nvfp4_rl.envs.problem import Message, Tools, message_from
from nvfp4_rl.errors import UserError

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("prompt", "instruction", "question", "problem")
_REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer")
_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Demonstration:
    messages: Sequence[Message]
    taught: Sequence[int]  # the places of the replies that get a loss
    tools: Tools = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    place: str = ""  # in its file

    @property
    def identity(self) -> str:
        return digest([[message.as_dict() for message in self.messages], self.tools, self.variables])


def read_demonstrations(source: Source, evaluating: bool = False) -> list[Demonstration]:
    chats: list[Demonstration] = []
    faults = []
    for path in find_files(source, evaluating):
        try:
            rows = list(read_rows(path))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        for row in rows:
            place = f"{path}: {row.place}"
            try:
                chats += [replace(demonstration_of(row.cells), place=place)] * row.copies
            except UserError as error:
                faults += [f"{place}: {error}"] * row.copies
    if faults:
        report_unusable(faults[0], len(faults), len(faults) + len(chats))
    if not chats:
        raise UserError(f"{source.path} has no rows.")
    return chats


def demonstration_of(row: Mapping[str, Any]) -> Demonstration:
    cells = {fold(name): cell for name, cell in row.items() if not is_blank(cell)}
    if column := _first(_CHAT_COLUMNS, cells):
        prompt, messages = [], _messages(cells[column], column)
    elif (asking := _first(_PROMPT_COLUMNS, cells)) and (replying := _first(_REPLY_COLUMNS, cells)):
        if asking == "instruction" and "input" in cells:  # Alpaca's form
            cells[asking] = f"{cells[asking]}\n\n{cells['input']}"
        prompt, messages = _turns(cells[asking], asking, "user"), _turns(cells[replying], replying, "assistant")
    else:
        has = ", ".join(f"{name!r:.60}" for name in list(cells)[:40]) or "nothing"
        raise UserError(f"it needs 'messages', or 'prompt' and 'completion', and has {has}.")
    if "system" in cells and (prompt or messages)[0].role != "system":
        prompt = [Message("system", str(cells["system"])), *prompt]
    taught = [place for place, message in enumerate(messages, len(prompt)) if _is_taught(message) and place]
    if not taught:
        raise UserError("it has no reply from the assistant to learn from.")
    tools = tools_of(cells)
    if not tools and from_json(cells.get("tools")):
        raise UserError(f"'tools' is no list of JSON schemas: {cells['tools']!r:.100}.")
    return Demonstration([*prompt, *messages], taught, tools, template_kwargs_of(cells))


def _first(names: Sequence[str], cells: Mapping[str, Any]) -> str | None:
    return next((name for name in names if name in cells), None)


def _turns(cell: Any, column: str, role: str) -> list[Message]:
    parsed = from_json(cell)
    is_chat_as_text = isinstance(parsed, list) and parsed and isinstance(parsed[0], dict) and "role" in parsed[0]
    return [Message(role, str(cell))] if is_scalar(cell) and not is_chat_as_text else _messages(cell, column)


def _messages(cell: Any, column: str) -> list[Message]:
    items = without_nulls(from_json(cell))
    if not isinstance(items, list | tuple) or not items:
        raise UserError(f"'{column}' must be a list of messages, not {cell!r:.60}.")
    try:
        return [message_from(_with_usual_keys(item)) for item in items]
    except UserError as error:
        raise UserError(f"'{column}' {error}") from None


def _with_usual_keys(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    fields = dict(item)
    if "from" in fields and "role" not in fields:
        role = str(fields.pop("from"))
        fields |= {"role": _SHARE_GPT_ROLES.get(role, role), "content": fields.pop("value", None)}
    if "tool_calls" in fields:  # tables keep them as JSON text, since their arguments differ
        fields["tool_calls"] = from_json(fields["tool_calls"])
    return fields


def _is_taught(message: Message) -> bool:
    if (weight := message.extra.get("weight", 1)) not in (0, 1):
        raise UserError(f"a message's 'weight' must be 0 or 1, not {weight!r:.60}.")
    return message.role == "assistant" and weight == 1
