"""Pretraining data. The `number`-th sequence is a function of the seed, so a resumed run needs no position."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from random import Random

import numpy as np

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.tasks.chat import Chat
from nvfp4_rl.tasks.task import GENERATORS
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.rollouts import shuffled_place


@dataclass(frozen=True)
class Corpus:
    sequence: Callable[[int], Sample]
    fingerprint: str


def load_corpus(recipe: Recipe, chat: Chat) -> Corpus:
    source, length = str(recipe.pretrain.data), recipe.pretrain.sequence_length
    if source in GENERATORS:
        return Corpus(lambda number: _generated(source, chat, Random(f"pretrain {recipe.seed} {number}")), source)
    try:
        stream = _indexed(Path(source)) if source.endswith(".idx") else _tokenized(Path(source), chat)
    except UserError as error:
        raise recipe.error("pretrain.data", str(error)) from None
    if not (windows := max(len(stream) - 1, 0) // length):
        raise recipe.error("pretrain.sequence_length", f"{source} has only {len(stream):,} tokens.")

    def window(number: int) -> Sample:
        start = shuffled_place(number, windows, recipe.seed) * length
        return Sample(stream[start : start + length + 1].astype(np.int64), np.arange(1, length + 1))

    probe = stream[:: max(len(stream) >> 16, 1)]
    return Corpus(window, f"{len(stream)} {hashlib.sha256(probe.tobytes()).hexdigest()}")


def _generated(source: str, chat: Chat, rng: Random) -> Sample:
    """Only the replies get a loss: the prompts are random, and predicting them would add nothing but noise."""
    tokens: list[int] = []
    scored: list[int] = []
    for prompt, reply in GENERATORS[source].document(rng):
        tokens += chat.continuation(prompt, tokens[-1]) if tokens else chat.opening(prompt)
        start = len(tokens)
        tokens += [*chat.tokenizer.encode(reply, add_special_tokens=False), chat.tokenizer.eos_token_id]
        scored += range(start, len(tokens))
    return Sample(np.array(tokens), np.array(scored))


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
            try:
                yield from [json.loads(line)["text"] + ""] if line.strip() else []
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{file}:{number}: expected a JSON object with a string under 'text'.") from None
