"""SFT's chats as tokens. Each reply is learned in the very context in which the policy would be asked for it."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random

import numpy as np

from nvfp4_rl.config.data import Source
from nvfp4_rl.config.recipe import Sft
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.corpus import Corpus, Text, generated_text
from nvfp4_rl.data.demonstrations import Demonstration, read_demonstrations
from nvfp4_rl.data.generated import GENERATORS
from nvfp4_rl.data.order import shuffled_place
from nvfp4_rl.data.problems import report_unusable
from nvfp4_rl.data.questions import questions_in
from nvfp4_rl.data.task import Task
from nvfp4_rl.errors import SettingError, UserError, blaming

_KEY = "sft.data"
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CONTEXT_CHARACTERS = 256  # of the text before a piece, which is far more than decides its first token

logger = logging.getLogger(__name__)


def load_sft_corpus(
    settings: Sft, seed: int, chat: Chat, max_positions: int, task: Task, withheld: Sequence[int] | None = None
) -> Corpus:
    """Tokenize as many chats as the stage will meet, so that a bad one shows before the first step.

    It leaves out those that ask what `task` holds out, unless a finished stage says which it has `withheld`.
    """
    path, limit = str(settings.data), min(settings.sequence_length, max_positions)
    given = _chats(settings, "eval_") if settings.eval_data else []
    if path in GENERATORS:
        drawn = [generated_text(path, chat, f"held out {number}") for number in range(settings.eval_chats)]
        held_out = _held_out_texts(given, settings, chat, limit) or (drawn if settings.holdout else [])
        return Corpus(
            _KEY, lambda n: [generated_text(path, chat, f"sft {seed} {n}")], path, held_out, settings.eval_every
        )

    training, measured = _split(_chats(settings, ""), given, settings)
    if withheld is None:
        withheld = _asking_held_out_problems(training, task)
    left_out = set(withheld)
    training = [each for place, each in enumerate(training) if place not in left_out]
    Random(f"sft {seed}").shuffle(training)
    with blaming(_KEY):
        met = tokenized(training, chat, limit, settings.steps * settings.batch_size)
    usable = [texts for _, texts in met]

    def texts(number: int) -> list[Text]:
        return usable[number if number < len(usable) else shuffled_place(number, len(usable), seed)]

    fingerprint = hashlib.sha256()
    for text in (text for each in usable for text in each):
        fingerprint.update(text.tokens.tobytes() + text.loss_positions.tobytes())
    passes = settings.steps * settings.batch_size / len(training)
    logger.info(f"SFT on {len(training):,} chats, {passes:.3g} times each, with {len(measured):,} held out")
    held_out = _held_out_texts(measured, settings, chat, limit)
    taught = {question for each, _ in met for question in questions_in(each)}
    return Corpus(_KEY, texts, fingerprint.hexdigest(), held_out, settings.eval_every, withheld, taught)


def tokenized(
    chats: Sequence[Demonstration], chat: Chat, limit: int, count: int
) -> list[tuple[Demonstration, list[Text]]]:
    """Return the first `count` chats that have a reply within `limit` tokens, with their texts."""
    tally = Counter[str]()
    faults = []

    def usable() -> Iterator[tuple[Demonstration, list[Text]]]:
        for each in chats:
            tally["chats"] += 1
            try:
                if texts := texts_of(each, chat, limit, tally):
                    yield each, texts
            except UserError as error:
                faults.append(f"{each.place}: {error}")

    result = list(islice(usable(), count))
    if faults:
        report_unusable(faults[0], len(faults), tally["chats"])
    overlong = f"replies, which would end after {limit:,} tokens: see sft.sequence_length and the model's positions."
    if not result:
        raise UserError(f"nothing is left without the {tally['overlong']:,} {overlong}")
    if tally["overlong"]:
        logger.warning(f"Left out {tally['overlong']:,} of {tally['replies']:,} {overlong}")
    if tally["thoughts"]:
        logger.warning(f"The chat template drops the reasoning of {tally['thoughts']:,} replies, so it is not learned.")
    return result


def texts_of(demonstration: Demonstration, chat: Chat, limit: int, tally: Counter[str]) -> list[Text]:
    """Return one for each context. A new one begins where the template rewrites what came before."""
    segments: list[tuple[list[int], list[int]]] = []
    so_far = ""  # the text of the last one
    for place in demonstration.taught:
        messages = demonstration.messages[: place + 1]
        asking, reply = chat.demonstrated(messages, demonstration.tools, demonstration.variables)
        if not asking.startswith(so_far):
            so_far = ""
        tokens, positions = segments[-1] if so_far else ([], [])
        prompt = tokens + chat.encode_after(so_far[-_CONTEXT_CHARACTERS:], asking[len(so_far) :])
        whole = prompt + chat.encode_after(asking[-_CONTEXT_CHARACTERS:], reply)
        tally["replies"] += 1
        if len(whole) > limit:  # cut off, it would teach the model not to end
            tally["overlong"] += 1
            continue
        thoughts = (str(messages[-1].extra.get(key, "")).strip()[:16] for key in _REASONING)
        tally["thoughts"] += any(thought not in reply for thought in thoughts)
        segments[len(segments) - bool(so_far) :] = [(whole, [*positions, *range(len(prompt), len(whole))])]
        so_far = asking + reply
    return [Text(np.array(tokens, np.int32), np.array(positions, np.int32)) for tokens, positions in segments]


def whole_texts_of(demonstration: Demonstration, chat: Chat, limit: int) -> list[Text]:
    tally = Counter[str]()
    texts = texts_of(demonstration, chat, limit, tally)
    if tally["overlong"]:
        raise UserError(f"the chat is longer than the model's {limit:,} positions.")
    return texts


def _chats(settings: Sft, prefix: str) -> list[Demonstration]:
    keys = {"path": f"{prefix}data", "revision": f"{prefix}revision", "split": f"{prefix}split", "subset": "subset"}
    source = Source(**{name: getattr(settings, key) for name, key in keys.items()})
    source._keys = {name: ("sft", key) for name, key in keys.items()}
    return read_demonstrations(source, evaluating=bool(prefix))


def _split(
    chats: list[Demonstration], given: list[Demonstration], settings: Sft
) -> tuple[list[Demonstration], list[Demonstration]]:
    """Return those to train on and those to measure. No copy of one of the latter is among the former."""
    identities = [each.identity for each in chats]
    if not given:
        distinct = dict(zip(identities, chats, strict=True))
        count = min(round(len(distinct) * settings.holdout), settings.eval_chats)
        given = [distinct[identity] for identity in sorted(distinct)[:count]]
    withheld = {each.identity for each in given}
    training = [each for each, identity in zip(chats, identities, strict=True) if identity not in withheld]
    if not training:
        raise SettingError(_KEY, "no chat is left once the held-out ones are set aside.")
    return training, given


def _asking_held_out_problems(chats: list[Demonstration], task: Task) -> list[int]:
    held_out = {question for asked in task.questions for questions in asked for question in questions}
    places = [place for place, each in enumerate(chats) if held_out and questions_in(each) & held_out]
    if len(places) == len(chats):
        raise SettingError(_KEY, "every chat asks a problem that RL is evaluated on, so none is left to train on.")
    if places:
        logger.warning(f"Left {len(places):,} chats out of SFT, since they ask problems that RL is evaluated on.")
    return places


def _held_out_texts(chats: list[Demonstration], settings: Sft, chat: Chat, limit: int) -> list[Text]:
    if not chats:
        return []
    with blaming("sft.eval_data" if settings.eval_data else "sft.holdout"):
        usable = tokenized(Random(0).sample(chats, len(chats)), chat, limit, settings.eval_chats)
    return [text for _, texts in usable for text in texts]
