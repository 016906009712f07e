"""Data for next-token training. The `number`-th item is a function of the seed, so a resumed run needs no position."""

import hashlib
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from nvfp4_rl.config.recipe import Pretrain
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.documents import documents, tokenized
from nvfp4_rl.data.generated import GENERATORS
from nvfp4_rl.data.order import shuffled_place
from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.problem import Message, Tools, as_messages
from nvfp4_rl.errors import SettingError, UserError, blaming

_KEY = "pretrain.data"


@dataclass(frozen=True)
class Text:
    tokens: np.ndarray
    loss_positions: np.ndarray  # the places in `tokens` that get a loss

    @property
    def scored(self) -> int:
        return len(self.loss_positions)


@dataclass(frozen=True)
class Corpus:
    key: str  # that names it in the recipe
    texts: Callable[[int], list[Text]]  # of one item. A chat has several if its template rewrites earlier turns
    fingerprint: str
    held_out: Sequence[Text] = ()
    eval_every: int = 0
    withheld: Sequence[int] = ()  # the places of the chats that are left out, since RL holds out what they ask
    taught: Set[str] = frozenset()  # the questions of the others


def load_corpus(settings: Pretrain, seed: int, chat: Chat, read: Callable[[Path], Iterator[str]] = documents) -> Corpus:
    source = str(settings.data)
    length = settings.sequence_length
    if source in GENERATORS:
        return Corpus(_KEY, lambda number: [generated_text(source, chat, f"pretrain {seed} {number}")], source)
    with blaming(_KEY):
        stream = _indexed(Path(source)) if source.endswith(".idx") else tokenized(read(Path(source)), chat.tokenizer)
    if not (windows := max(len(stream) - 1, 0) // length):
        raise SettingError("pretrain.sequence_length", f"{source} has only {len(stream):,} tokens.")

    def window(number: int) -> list[Text]:
        start = shuffled_place(number, windows, seed) * length
        return [Text(stream[start : start + length + 1], np.arange(1, length + 1))]

    probe = stream[:: max(len(stream) >> 16, 1)]
    return Corpus(_KEY, window, f"{len(stream)} {hashlib.sha256(probe.tobytes()).hexdigest()}")


def generated_text(source: str, chat: Chat, seed: str) -> Text:
    """Return one generated document.

    Only the replies get a loss: the prompts are random, and predicting them would add nothing but noise.
    """
    tokens: list[int] = []
    scored: list[int] = []
    messages: list[Message] = []
    tools: Tools = ()
    for prompt, reply in GENERATORS[source].document(Random(seed)):
        turn = prompt if isinstance(prompt, Turn) else Turn(prompt)
        said = as_messages(turn.prompt)
        tools = tools or turn.tools
        tokens = chat.continued(tokens, messages, said, tools)[0] if tokens else chat.opening(said, tools)
        messages += [*said, Message("assistant", reply)]
        start = len(tokens)
        tokens += chat.as_sampled(reply)
        scored += range(start, len(tokens))
    return Text(np.array(tokens), np.array(scored))


def _indexed(index: Path) -> np.ndarray:
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    try:
        dataset = IndexedDataset(str(index.with_suffix("")))
    except AssertionError as error:
        raise UserError(f"{index} and its .bin file are not Megatron's indexed data: {error}") from None
    return np.memmap(index.with_suffix(".bin"), dtype=dataset.index.dtype, mode="r")
