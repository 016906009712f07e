"""YAML as people type it.

Unquoted scalars stay text until the key's own type is known. So `1e-6` is a number where a number is wanted,
`off` is false where a flag is, and `4:00:00` is never read in base 60.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from nvfp4_rl.errors import Key, UserError, dotted
from nvfp4_rl.text import decoded

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000  # counted with aliases expanded
MAX_CHARACTERS = 2 * MAX_BYTES  # likewise
MAX_NESTING = 32

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Unquoted(str):
    """A scalar that may be a number or a flag."""


@dataclass(frozen=True)
class Location:
    """Where a value was written. Without a file, on the command line."""

    file: Path | None = None
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "command line"


@dataclass
class Document:
    values: Any = None
    locations: dict[Key, Location] = field(default_factory=dict)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def guess_types(value: Any) -> Any:
    """Read unquoted scalars as numbers and flags where no schema gives their type."""
    if isinstance(value, dict):
        return {key: guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [guess_types(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _NUMBER.fullmatch(value):
        digits = value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    return _FLAGS.get(value.lower(), str(value))


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path}: a recipe may have at most {MAX_BYTES >> 20} MiB.")
    try:
        text = decoded(content)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return parse(text, path)


def parse(content: str, file: Path | None = None, prefix: Key = ()) -> Document:
    """Parse `content` as the value of the key `prefix`."""
    try:
        root = yaml.compose(content, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        location = Location(file, error.problem_mark.line + 1 if error.problem_mark else 1)
        pasted = "\u00a0" in content
        hint = " The text has no-break spaces, which YAML does not take for spaces." if pasted else ""
        raise UserError(f"{location}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = getattr(error, "reason", "nested too deeply")
        raise UserError(f"{file or Location()}: not valid YAML: {cause}.") from None
    builder = _Builder(file)
    return Document(None if root is None else builder.build(root, prefix), builder.locations)


def dump(values: Any) -> str:
    """Return ASCII text that `parse` reads back to the same values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, width=math.inf)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote a text unless it is a plain word.

        PyYAML would leave `1e3` unquoted, which `guess_types` takes for a number.
        """
        is_word = re.fullmatch(r"[\w./-]+", text) and guess_types(Unquoted(text)) == text
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


class _Builder:
    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.count = 0
        self.characters = 0
        self.locations: dict[Key, Location] = {}

    def build(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self.count += 1
        location = self._location(node)
        self.characters += len(str(key[-1:])) + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self.count > MAX_VALUES or self.characters > MAX_CHARACTERS or depth > MAX_NESTING:
            limits = f"{MAX_VALUES:,} values, {MAX_CHARACTERS:,} characters or {MAX_NESTING} levels"
            raise UserError(f"{location}: more than {limits}, counting what aliases expand to.")
        self.locations.setdefault(key, location)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._build_mapping(node, key, depth + 1)
        if isinstance(node, yaml.ScalarNode) and node.style:
            return node.value
        return None if node.tag.endswith(":null") else Unquoted(node.value)

    def _build_mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            location = self._location(name_node)
            if not isinstance(name, str):
                raise UserError(f"{location}: a key must be a name, not a list or a mapping.")
            if name in own:
                first = self.locations[(*key, name)].line
                raise UserError(f"{location}: {dotted((*key, name))}: repeated key; line {first} sets it too.")
            if name != "<<":
                self.locations[(*key, name)] = location
                own[name] = self.build(value_node, (*key, name), depth)
                continue
            for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                if not isinstance(base, yaml.MappingNode):
                    raise UserError(f"{location}: '<<' can only merge mappings.")
                merged = self.build(base, key, depth) | merged
        return merged | own

    def _location(self, node: yaml.Node) -> Location:
        return Location(self.file, node.start_mark.line + 1)
