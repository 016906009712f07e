"""How a set's episodes get their rewards: as a recipe names it, and as loaded functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, cast

from nvfp4_rl.envs.conventions import Response, RewardContext, Steps, keywords_for, reward_for
from nvfp4_rl.envs.environments import Access, AsyncPlay, Episode, Game, GeneratorPlay, Play
from nvfp4_rl.envs.loading import load_function
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.envs.results import Fields, Result, Unscored
from nvfp4_rl.errors import Key, UserError, blaming

_REWARDS = {
    "math": "nvfp4_rl:math_reward",
    "exact": "nvfp4_rl.envs.rewards:exact_reward",
    "checksum": "nvfp4_rl.envs.rewards:checksum_reward",
}
_ENVIRONMENTS = {"nim": "nvfp4_rl.envs.nim:play", "calculator": "nvfp4_rl.envs.calculator:play"}


@dataclass(frozen=True)
class Scoring:
    """An environment, or else rewards and their weights, if any. `key` is the place in the recipe that names them."""

    rewards: tuple[tuple[str, float], ...] = ()
    environment: str | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    key: Key = field(default=("data", "reward"), compare=False)

    @property
    def functions(self) -> list[str]:
        return [self.environment] if self.environment else [name for name, _ in self.rewards]

    @property
    def names(self) -> list[str]:
        """The names that the rewards are logged under."""
        names = [name.rpartition(":")[2] for name, _ in self.rewards]
        return names if len(set(names)) == len(names) else [f"{name}_{n}" for n, name in enumerate(names, 1)]

    @property
    def is_shipped(self) -> bool:
        return all(name in (_ENVIRONMENTS if self.environment else _REWARDS) for name in self.functions)


@dataclass(frozen=True)
class RewardSignature:
    """What the functions' signatures say about the data and the calls that they want."""

    reads_row: bool
    needs_answer: bool
    is_async: bool = False
    batched: bool = False
    reads_prompt: bool = False
    columns: tuple[str, ...] = ()
    required: tuple[str, ...] = ()  # the first function's parameters that have no default


class Rewards:
    def __init__(self, scoring: Scoring) -> None:
        functions = [load_function(name, _REWARDS) for name, _ in scoring.rewards]
        keywords = [keywords_for(function, scoring.kwargs) for function in functions]
        if unknown := [name for name in scoring.kwargs if not any(name in own for own in keywords)]:
            raise UserError(f"environment_kwargs has '{unknown[0]}', which is no parameter of it.")
        rewards = [reward_for(function, own) for function, own in zip(functions, keywords, strict=True)]
        self._terms = list(zip(scoring.names, rewards, (weight for _, weight in scoring.rewards), strict=True))
        self.signature = RewardSignature(
            reads_row=any(reward.reads_row for reward in rewards),
            needs_answer=any(reward.needs_answer for reward in rewards),
            is_async=bool(functions) and all(map(_is_async, functions)),
            batched=any(reward.batched for reward in rewards),
            columns=tuple(column for reward in rewards for column in reward.columns),
            reads_prompt=any(reward.reads_prompt for reward in rewards),
            required=rewards[0].required if rewards else (),
        )

    def score(
        self, problem: Problem, responses: Sequence[Response], context: RewardContext
    ) -> Steps[list[Result | Unscored]]:
        terms: list[list[float]] = [[] for _ in responses]
        logged: list[Fields] = [{} for _ in responses]
        for name, reward, weight in self._terms:
            # Graders of code often take the row's tests apart.
            values = yield from reward.scores(deepcopy(problem), responses, context)
            for index, (score, fields) in enumerate(values):
                logged[index] |= fields
                if score is not None:
                    terms[index].append(weight * score)
                    if len(self._terms) > 1:
                        logged[index][name] = score
        scored = zip(terms, logged, strict=True)
        return [Result({"policy": float(sum(each))}, fields) if each else Unscored() for each, fields in scored]


class Environment:
    def __init__(self, name: str, kwargs: Mapping[str, Any]) -> None:
        function = load_function(name, _ENVIRONMENTS)
        is_async = _is_async(function)
        try:
            inspect.signature(function).bind(None, None, **kwargs)
        except TypeError as error:
            second = "episode" if is_async else "rng"
            raise UserError(f"it is called with (problem, {second}, **environment_kwargs): {error}.") from None
        self._function = partial(function, **kwargs)
        self.signature = RewardSignature(reads_row=True, needs_answer=not is_async, is_async=is_async)

    def begin(self, problem: Problem, rng: Random, access: Access) -> Play:
        if self.signature.is_async:
            return AsyncPlay(partial(self._function, problem), Episode(rng, access))
        game = self._function(problem, rng)
        if not inspect.isgenerator(game):
            raise UserError("data.environment must be an async function, or a generator that yields Turn objects.")
        return GeneratorPlay(cast(Game, game))


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def load_scoring(scoring: Scoring) -> Rewards | Environment:
    with blaming(scoring.key):
        return Environment(scoring.environment, scoring.kwargs) if scoring.environment else Rewards(scoring)
