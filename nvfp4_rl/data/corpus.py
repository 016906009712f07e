"""Pretraining data. The `number`-th sequence is a function of the seed, so a resumed run needs no position."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from random import Random

import numpy as np

from nvfp4_rl.config.recipe import Pretrain
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.order import shuffled_place
from nvfp4_rl.data.task import GENERATORS
from nvfp4_rl.errors import SettingError, UserError, blaming


@dataclass(frozen=True)
class Text:
    tokens: np.ndarray
    scored: np.ndarray  # the places in `tokens` that get a loss


@dataclass(frozen=True)
class Corpus:
    sequence: Callable[[int], Text]
    fingerprint: str


def load_corpus(settings: Pretrain, seed: int, chat: Chat) -> Corpus:
    source = str(settings.data)
    length = settings.sequence_length
    if source in GENERATORS:
        return Corpus(lambda number: _generated(source, chat, Random(f"pretrain {seed} {number}")), source)
    with blaming("pretrain.data"):
        stream = _indexed(Path(source)) if source.endswith(".idx") else _tokenized(Path(source), chat)
    if not (windows := max(len(stream) - 1, 0) // length):
        raise SettingError("pretrain.sequence_length", f"{source} has only {len(stream):,} tokens.")

    def window(number: int) -> Text:
        start = shuffled_place(number, windows, seed) * length
        return Text(stream[start : start + length + 1].astype(np.int64), np.arange(1, length + 1))

    probe = stream[:: max(len(stream) >> 16, 1)]
    return Corpus(window, f"{len(stream)} {hashlib.sha256(probe.tobytes()).hexdigest()}")


def _generated(source: str, chat: Chat, rng: Random) -> Text:
    """Only the replies get a loss: the prompts are random, and predicting them would add nothing but noise."""
    tokens: list[int] = []
    scored: list[int] = []
    for prompt, reply in GENERATORS[source].document(rng):
        tokens += chat.continuation(prompt, tokens[-1]) if tokens else chat.opening(prompt)
        start = len(tokens)
        tokens += [*chat.tokenizer.encode(reply, add_special_tokens=False), chat.tokenizer.eos_token_id]
        scored += range(start, len(tokens))
    return Text(np.array(tokens), np.array(scored))


def _indexed(index: Path) -> np.ndarray:
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    try:
        dataset = IndexedDataset(str(index.with_suffix("")))
    except AssertionError as error:
        raise UserError(f"{index} and its .bin file are not Megatron's indexed data: {error}") from None
    return np.memmap(index.with_suffix(".bin"), dtype=dataset.index.dtype, mode="r")


def _tokenized(source: Path, chat: Chat) -> np.ndarray:
    pieces = [np.empty(0, np.int32)]
    for texts in batched(_documents(source), 1024):
        for tokens in chat.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]:
            pieces.append(np.array([*tokens, chat.tokenizer.eos_token_id], np.int32))
    return np.concatenate(pieces)


def _documents(source: Path) -> Iterator[str]:
    """A text file is one document. A JSON Lines file has one in each line's `text`, as Megatron's tools expect."""
    files = [source] if source.is_file() else sorted(p for p in source.rglob("[!.]*") if p.is_file())
    if not files:
        raise UserError(f"{source} is not a local file, or a folder with files.")
    for file in files:
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{file} is not UTF-8 text.") from None
        if file.suffix not in (".jsonl", ".json"):
            yield text
            continue
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield _text_of(line, f"{file}:{number}")


def _text_of(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except ValueError:
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("text"), str):
        raise UserError(f"{place}: expected a JSON object with a string under 'text'.")
    return record["text"]
