"""How a set's episodes get their rewards: as a recipe names it, and as loaded functions."""

import asyncio
import inspect
import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, cast

from nvfp4_rl.envs.conventions import Finish, Occasion, Response, keywords_for, reward_for
from nvfp4_rl.envs.environments import AsyncPlay, Game, GeneratorPlay, Play
from nvfp4_rl.envs.loading import load_function
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.envs.results import Fields, Result
from nvfp4_rl.errors import Key, UserError, blaming

_REWARDS = {
    "math": "nvfp4_rl:math_reward",
    "exact": "nvfp4_rl.envs.rewards:exact_reward",
    "checksum": "nvfp4_rl.envs.rewards:checksum_reward",
}
_ENVIRONMENTS = {"nim": "nvfp4_rl.envs.nim:play", "calculator": "nvfp4_rl.envs.calculator:play"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    """An environment, or else rewards and their weights. `key` is the place in the recipe that names them."""

    rewards: tuple[tuple[str, float], ...] = ()
    environment: str | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    key: Key = field(default=("data", "reward"), compare=False)

    @property
    def is_shipped(self) -> bool:
        if self.environment:
            return self.environment in _ENVIRONMENTS
        return all(name in _REWARDS for name, _ in self.rewards)


@dataclass(frozen=True)
class Habits:
    """What the functions' signatures say about the data and the calls that they want."""

    reads_row: bool
    reduces_answer: bool  # unless `data.raw_answers` is set
    needs_answer: bool
    batched: bool = False
    columns: tuple[str, ...] = ()


class Rewards:
    def __init__(self, scoring: Scoring) -> None:
        functions = [load_function(name, _REWARDS) for name, _ in scoring.rewards]
        keywords = [keywords_for(function, scoring.kwargs) for function in functions]
        if unknown := [name for name in scoring.kwargs if not any(name in own for own in keywords)]:
            raise UserError(f"environment_kwargs has '{unknown[0]}', which is no parameter of it.")
        rewards = [reward_for(function, own) for function, own in zip(functions, keywords, strict=True)]
        names = [name.rpartition(":")[2] for name, _ in scoring.rewards]
        if len(set(names)) < len(names):
            names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
        self._terms = list(zip(names, rewards, (weight for _, weight in scoring.rewards), strict=True))
        self._has_warned = False
        self.habits = Habits(
            reads_row=any(reward.reads_row for reward in rewards),
            reduces_answer=len(rewards) == 1 and rewards[0].reduces_answer,
            needs_answer=any(reward.needs_answer for reward in rewards),
            batched=any(reward.batched for reward in rewards),
            columns=tuple(column for reward in rewards for column in reward.columns),
        )

    def score(
        self, problem: Problem, responses: Sequence[Response], occasion: Occasion, finish: Finish
    ) -> list[Result]:
        terms: list[list[float]] = [[] for _ in responses]
        logged: list[Fields] = [{} for _ in responses]
        for name, reward, weight in self._terms:
            # Graders of code often take the row's tests apart.
            for index, (score, fields) in enumerate(reward.scores(deepcopy(problem), responses, occasion, finish)):
                logged[index] |= fields
                if score is not None:
                    terms[index].append(weight * score)
                    if len(self._terms) > 1:
                        logged[index][name] = score
        if not all(terms) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Every reward function returned None for {problem.prompt!r:.200}. As in TRL, that scores 0."
            )
        return [Result({"policy": float(sum(each))}, fields) for each, fields in zip(terms, logged, strict=True)]


class Environment:
    def __init__(self, name: str, kwargs: Mapping[str, Any]) -> None:
        function = load_function(name, _ENVIRONMENTS)
        self._is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        try:
            inspect.signature(function).bind(None, None, **kwargs)
        except TypeError as error:
            second = "episode" if self._is_async else "rng"
            raise UserError(f"it is called with (problem, {second}, **environment_kwargs): {error}.") from None
        self._function = partial(function, **kwargs)
        self.habits = Habits(reads_row=True, reduces_answer=not self._is_async, needs_answer=not self._is_async)

    def begin(self, problem: Problem, rng: Random, loop: asyncio.AbstractEventLoop) -> Play:
        if self._is_async:
            return AsyncPlay(self._function, problem, rng, loop)
        game = self._function(problem, rng)
        if not inspect.isgenerator(game):
            raise UserError("data.environment must be an async function, or a generator that yields Turn objects.")
        return GeneratorPlay(cast(Game, game))


def load_scoring(scoring: Scoring) -> Rewards | Environment:
    with blaming(scoring.key):
        return Environment(scoring.environment, scoring.kwargs) if scoring.environment else Rewards(scoring)
