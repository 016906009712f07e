"""From the files of a pretraining corpus to one stream of tokens."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from nvfp4_rl.data.sources import files_under, is_data
from nvfp4_rl.data.tables import format_of, read_rows, read_text
from nvfp4_rl.errors import UserError
from nvfp4_rl.text import well_formed

_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e|notice|changelog)(\.\w+)?", re.IGNORECASE)
_TEXT_FILE = re.compile(r".*\.(txt|text)(\.gz)?", re.IGNORECASE)
_RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet")
# A tokenizer needs some 200 bytes for each character that it is given at once.
_PIECE_CHARACTERS = 16_384
_PIECES_AT_ONCE = 32
_BETWEEN_WORDS = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")
_CONTEXT_CHARACTERS = 64

logger = logging.getLogger(__name__)


class _Piece(NamedTuple):
    context: str  # what comes just before it, so that it is not tokenized as the start of a text
    text: str
    is_last: bool


def documents(source: Path) -> Iterator[str]:
    """Yield a corpus's documents.

    A text file is one document. A table has one in each row's `text`, as Megatron's tools expect.
    """
    for file in [source] if source.is_file() else _meant_files(source):
        yield from documents_in(file, is_table=format_of(file) is not None)


def tokenized(texts: Iterable[str], tokenizer: Any) -> np.ndarray:
    """Return the documents as one stream of tokens, with the end token after each."""
    parts = [np.empty(0, np.int32)]
    for pieces in batched((piece for text in texts for piece in _pieces(text)), _PIECES_AT_ONCE):
        with_context = _encode([piece.context + piece.text for piece in pieces], tokenizer)
        contexts = _encode([piece.context for piece in pieces], tokenizer)
        for piece, tokens, context in zip(pieces, with_context, contexts, strict=True):
            straddled = tokens[: len(context)] != context  # only where a cut found no gap between two words
            own = _encode([piece.text], tokenizer)[0] if straddled else tokens[len(context) :]
            parts.append(np.array([*own, tokenizer.eos_token_id] if piece.is_last else own, np.int32))
    return np.concatenate(parts)


def _meant_files(folder: Path) -> list[Path]:
    """Return a folder's text files and tables. One with neither, such as source code, is taken whole."""
    visible = sorted(path for path in map(PurePosixPath, files_under(folder)) if is_data(path))
    content = [path for path in visible if not _ABOUT_THE_FOLDER.fullmatch(path.name)]
    meant = [
        path for path in content if _TEXT_FILE.fullmatch(path.name) or format_of(path) in _RECORD_FORMATS
    ] or content
    if not meant:
        raise UserError(f"{folder} is not a local file, or a folder with files.")
    logger.info("%s: pretraining on %d files: %.500s", folder, len(meant), ", ".join(map(str, meant)))
    if others := sorted(set(visible) - set(meant)):
        logger.warning("%s: left out %d other files: %.500s", folder, len(others), ", ".join(map(str, others)))
    return [folder / path for path in meant]


def documents_in(file: Path, is_table: bool) -> Iterator[str]:
    try:
        if not is_table:
            yield read_text(file).replace("\r\n", "\n").replace("\r", "\n")
            return
        for row in read_rows(file):
            if not isinstance(text := row.cells.get("text"), str):
                raise UserError(f"{row.place}: expected a string under 'text'.")
            yield well_formed(text)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def _pieces(text: str) -> Iterator[_Piece]:
    start = 0
    while len(text) - start > 2 * _PIECE_CHARACTERS:
        gap = _BETWEEN_WORDS.search(text, start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS)
        end = gap.start() if gap else start + 2 * _PIECE_CHARACTERS
        yield _Piece(text[max(start - _CONTEXT_CHARACTERS, 0) : start], text[start:end], is_last=False)
        start = end
    yield _Piece(text[max(start - _CONTEXT_CHARACTERS, 0) : start], text[start:], is_last=True)


def _encode(texts: list[str], tokenizer: Any) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
