"""The JSON files of a model's folder, which may come from anyone."""

import json
from pathlib import Path
from typing import Any

from nvfp4_rl.errors import UserError
from nvfp4_rl.text import decoded

# Parsed, a file can take 25 times its size. Published configs reach 2 MiB, and vocabularies and indexes 35.
_CONFIG_BYTES = 8 << 20
_TABLE_BYTES = 64 << 20
_DEPTH = 32  # whatever copies or prints a config recurses

_TOKENIZER_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "tokenizer.json",
    "vocab.json",
)


def read_object(file: Path) -> dict[str, Any]:
    """Return the file's JSON object, which is empty if there is no such file."""
    if not file.exists():
        return {}
    content = _content(file)
    too_deep = UserError(f"{file} is nested more than {_DEPTH} deep.")
    try:
        value = json.loads(decoded(content))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {str(error).removesuffix('.')}.") from None
    except RecursionError:
        raise too_deep from None
    except MemoryError:
        raise UserError(f"{file} does not fit into memory.") from None
    if not isinstance(value, dict):
        raise UserError(f"{file} must hold a JSON object, in braces.")
    if _is_too_deep(value):
        raise too_deep
    return value


def check_tokenizer_files(folder: Path) -> None:
    """transformers reads these without any limit."""
    for name in _TOKENIZER_FILES:
        read_object(folder / name)


def end_tokens(config: dict[str, Any]) -> list[int]:
    """Return those that a model's config or generation config names."""
    given = config.get("eos_token_id")
    tokens = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in tokens):
        raise UserError("its eos_token_id must be a token's number, or a list of them.")
    return tokens


def _content(file: Path) -> bytes:
    limit = _CONFIG_BYTES if file.name.endswith("config.json") else _TABLE_BYTES
    if not file.is_file():  # a pipe or a device may never end
        raise UserError(f"{file} is not a regular file.")
    try:
        if (size := file.stat().st_size) > limit:
            raise UserError(f"{file} has {size:,} bytes, and such a file may have {limit >> 20} MiB.")
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None


def _is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
