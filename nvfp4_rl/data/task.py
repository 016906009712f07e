"""The recipe's `data` section, loaded: what to train on, what to hold out, and how to play it."""

import hashlib
import logging
from dataclasses import dataclass, replace
from random import Random
from typing import Literal, Protocol

from nvfp4_rl.config.recipe import GENERATED, Data
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.problems import load_problems
from nvfp4_rl.envs import arithmetic, nim
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.errors import SettingError


class _Generator(Protocol):
    def problems(self, split: str) -> list[Problem]: ...

    def document(self, rng: Random) -> list[tuple[str, str]]:
        """Return the prompts and replies of one pretraining sequence."""


GENERATORS: dict[str, _Generator] = dict(
    zip(GENERATED, (arithmetic.ADDITION, arithmetic.MULTIPLICATION, nim), strict=True)
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    train: list[Problem]
    held_out: list[Problem]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.train).encode()).hexdigest()

    @property
    def held_out_fingerprint(self) -> str:
        return hashlib.sha256(repr(self.held_out).encode()).hexdigest()


def load_task(data: Data, most_held_out: int | None, chat: Chat) -> Task:
    train = _load(data, chat, "path", "train")
    if data.eval_path is not None or data.path in GENERATORS:
        held_out = _load(data, chat, "eval_path" if data.eval_path else "path", "test")
        if data.path not in GENERATORS:
            train = _without(train, held_out)
    else:
        # The same for every seed, so that runs can be compared.
        Random(0).shuffle(train)
        count = max(round(len(train) * data.holdout), 1)
        train, held_out = train[count:], train[:count]
    if not train:
        raise SettingError("data.path", "no problem is left to train on once the held-out ones are set aside.")
    if most_held_out is not None and most_held_out < len(held_out):
        held_out = Random(0).sample(held_out, most_held_out)
    return Task(train, held_out)


def _load(data: Data, chat: Chat, key: str, split: Literal["train", "test"]) -> list[Problem]:
    source = getattr(data, key)
    if source in GENERATORS:
        problems = GENERATORS[source].problems(split)
    else:
        columns = {"prompt_column": data.prompt_column, "answer_column": data.answer_column}
        revision = data.revision if key == "path" else data.eval_revision
        problems = load_problems(source, split=split, subset=data.subset, revision=revision, **columns)
    problems = [replace(p, prompt=p.prompt + data.instruction) if isinstance(p.prompt, str) else p for p in problems]
    fitting = [problem for problem in problems if len(chat.opening(problem.prompt)) <= data.max_prompt_tokens]
    if not fitting:
        raise SettingError("data.max_prompt_tokens", f"every prompt in {source} has more tokens than this.")
    if overlong := len(problems) - len(fitting):
        limit = f"data.max_prompt_tokens={data.max_prompt_tokens}"
        logger.warning(f"{source}: left out {overlong:,} of {len(problems):,} prompts, which exceed {limit}.")
    return fitting


def _without(train: list[Problem], held_out: list[Problem]) -> list[Problem]:
    prompts = {problem.prompt for problem in held_out}
    kept = [problem for problem in train if problem.prompt not in prompts]
    if leaked := len(train) - len(kept):
        logger.warning(f"Left {leaked:,} prompts out of training, because data.eval_path has them too.")
    return kept
