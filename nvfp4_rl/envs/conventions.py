"""How each framework calls a reward. A function's parameter names tell which one it was written for."""

import inspect
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.envs.results import Fields, plain_fields, score_and_fields
from nvfp4_rl.errors import UserError

type RewardValue = tuple[float | None, Fields]  # None where the function does not apply
type RewardValues = list[RewardValue]
# Yields what a user's function returned, and is sent that back: awaited, if the function is async.
type Steps[T] = Generator[Any, Any, T]


@dataclass(frozen=True)
class Response:
    text: str
    without_special_tokens: str  # which is what verl and TRL pass
    tokens: list[int]
    truncated: bool = False
    prompt: str = ""  # as the model saw it. Only a reward that `reads_prompt` gets this and its tokens
    prompt_tokens: Sequence[int] = ()


@dataclass(frozen=True)
class RewardContext:
    """Where and when a problem is played."""

    source: str
    step: int
    steps: int


class Reward:
    """`f(response, answer)`, which may also ask for `row`."""

    signature = "(response, answer)"
    batched = False
    reads_row = True
    reads_prompt = False
    needs_answer = False

    def __init__(self, function: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        self._function = function
        self._kwargs = kwargs
        self._signature = inspect.signature(function)
        self._parameters = self._signature.parameters
        try:
            self._check()
        except TypeError as error:
            raise UserError(f"it is called with {self.signature}: {error}.") from None

    @property
    def required(self) -> tuple[str, ...]:
        """The names of the parameters that have no default."""
        named = (p for p in self._parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        return tuple(p.name for p in named if p.default is p.empty)

    @property
    def columns(self) -> list[str]:
        """The columns that the data must have."""
        return []

    def scores(self, problem: Problem, responses: Sequence[Response], context: RewardContext) -> Steps[RewardValues]:
        values: RewardValues = []
        for response in responses:
            values.append(score_and_fields((yield self._call(problem, response, context))))
        return values

    def _check(self) -> None:
        further = list(self._parameters.values())[2:]
        self.reads_row = "row" not in self._kwargs and any(p.name == "row" and p.default is p.empty for p in further)
        self.needs_answer = not self.reads_row
        self._signature.bind(None, None, **self._own_keywords({}))

    def _call(self, problem: Problem, response: Response, context: RewardContext) -> Any:
        return self._function(response.text, problem.answer, **self._own_keywords(problem.row))

    def _own_keywords(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._kwargs, "row": row} if self.reads_row else dict(self._kwargs)

    def _accepted(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords that the function has a place for, and the recipe's."""
        return {**_with_a_place(self._parameters, offered), **self._kwargs}


class VerlReward(Reward):
    signature = "verl's (data_source, solution_str, ground_truth, extra_info)"
    needs_answer = True
    _OFFERED = ("data_source", "solution_str", "ground_truth", "extra_info")

    def _check(self) -> None:
        self._signature.bind(**self._accepted(dict.fromkeys(self._OFFERED)))

    def _call(self, problem: Problem, response: Response, context: RewardContext) -> Any:
        arguments = _verl_arguments(problem, response, context)
        return self._function(**self._accepted(dict(zip(self._OFFERED, arguments, strict=True))))


class VerlBatchReward(VerlReward):
    signature = "verl's (data_sources, solution_strs, ground_truths, extra_infos)"
    batched = True
    _OFFERED = ("data_sources", "solution_strs", "ground_truths", "extra_infos")

    def scores(self, problem: Problem, responses: Sequence[Response], context: RewardContext) -> Steps[RewardValues]:
        columns = map(list, zip(*(_verl_arguments(problem, each, context) for each in responses), strict=True))
        returned = yield self._function(**self._accepted(dict(zip(self._OFFERED, columns, strict=True))))
        return _batch_scores(returned, len(responses))


def _verl_arguments(problem: Problem, response: Response, context: RewardContext) -> tuple[Any, str, Any, Any]:
    row = problem.row
    reward_model = row.get("reward_model")
    label = (reward_model if isinstance(reward_model, Mapping) else {}).get("ground_truth", problem.answer)
    extra_info = row.get("extra_info") or {}
    if isinstance(extra_info, Mapping):
        extra_info = {**extra_info, "num_turns": 2, "rollout_reward_scores": {}}  # verl counts the prompt as one
    return row.get("data_source", context.source), response.without_special_tokens, label, extra_info


class SlimeReward(Reward):
    signature = "slime's (args, sample)"
    reads_prompt = True

    def _check(self) -> None:
        self._signature.bind(None, None)

    def _call(self, problem: Problem, response: Response, context: RewardContext) -> Any:
        return self._function(SimpleNamespace(**self._kwargs), _slime_sample(problem, response))


class SlimeBatchReward(SlimeReward):
    signature = "slime's (args, samples)"
    batched = True

    def scores(self, problem: Problem, responses: Sequence[Response], context: RewardContext) -> Steps[RewardValues]:
        samples = [_slime_sample(problem, response) for response in responses]
        returned = yield self._function(SimpleNamespace(**self._kwargs), samples)
        return _batch_scores(returned, len(responses))


class _SlimeSample(SimpleNamespace):
    Status = StrEnum("Status", "PENDING COMPLETED TRUNCATED ABORTED FAILED")


def _slime_sample(problem: Problem, response: Response) -> Any:
    """Return one of slime's own class if the reward has imported that, since its examples insist on it."""
    kind: Any = getattr(sys.modules.get("slime.utils.types"), "Sample", _SlimeSample)
    return kind(
        prompt=response.prompt,
        tokens=[*response.prompt_tokens, *response.tokens],
        response=response.text,
        response_length=len(response.tokens),
        status=kind.Status.TRUNCATED if response.truncated else kind.Status.COMPLETED,
        label=problem.row.get("label", problem.answer),
        metadata=problem.row.get("metadata") or {},
    )


class TrlReward(Reward):
    """A reward in TRL's form.

    Its batch is one problem's samples, so that no timing decides which are scored together.
    """

    signature = "TRL's (prompts, completions, completion_ids, COLUMNS...)"
    batched = True
    _OFFERED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")

    @property
    def columns(self) -> list[str]:
        return sorted(set(self.required) - {*self._OFFERED, *self._kwargs})

    def scores(self, problem: Problem, responses: Sequence[Response], context: RewardContext) -> Steps[RewardValues]:
        count = len(responses)
        extras: dict[str, Sequence[Any]] = {}
        metrics: dict[str, list[float]] = {}
        completions: list[Any] = [response.without_special_tokens for response in responses]
        if not isinstance(problem.prompt, str):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        offered = dict.fromkeys(self.columns, [None] * count)  # JSON may leave a column out of some rows
        offered |= {
            name: [value] * count for name, value in problem.row.items() if name not in ("prompt", "completion")
        }
        given = {
            "prompts": [_plain_prompt(problem) for _ in responses],
            "completions": completions,
            "completion_ids": [response.tokens for response in responses],
            "trainer_state": SimpleNamespace(global_step=context.step, max_steps=context.steps),
            "log_extra": lambda column, values: extras.update({column: values}),
            "log_metric": lambda name, value: metrics.setdefault(name, []).append(value),
        }
        returned = yield self._function(**self._accepted(offered | given))
        scores: RewardValues = []
        for index, (score, fields) in enumerate(_batch_scores(returned, count)):
            logged = {name: values[index] for name, values in extras.items()}
            logged |= {name: fmean(values) for name, values in metrics.items()}
            scores.append((score, fields | plain_fields(logged)))
        return scores

    def _check(self) -> None:
        self._signature.bind(**self._accepted(dict.fromkeys([*self._OFFERED, *self.columns])))


def _batch_scores(returned: Any, count: int) -> RewardValues:
    if isinstance(returned, str | Mapping) or not hasattr(returned, "__len__") or len(returned) != count:
        problem = f"a batched function must return a reward for each of {count} completions"
        raise UserError(f"{problem}, not {returned!r:.200}.")
    return [(None, {}) if value is None else score_and_fields(value) for value in returned]


def reward_for(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Reward:
    parameters = inspect.signature(function).parameters
    takes_all = _takes_any_keyword(parameters)
    # `f(solution_str, ground_truth)` alone is no function that verl could call, so it is one of ours.
    if "solution_str" in parameters and (takes_all or parameters.keys() & {"data_source", "extra_info"}):
        return VerlReward(function, kwargs)
    if "solution_strs" in parameters:
        return VerlBatchReward(function, kwargs)
    if parameters.keys() & {"completions", "completion_ids"}:
        return TrlReward(function, kwargs)
    if list(parameters)[:2] == ["args", "sample"]:
        return SlimeReward(function, kwargs)
    if list(parameters)[:2] == ["args", "samples"]:
        return SlimeBatchReward(function, kwargs)
    return Reward(function, kwargs)


def keywords_for(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that it has a place for."""
    parameters = inspect.signature(function).parameters
    is_slimes = list(parameters)[:1] == ["args"]  # which holds them all
    return dict(kwargs) if is_slimes else _with_a_place(parameters, kwargs)


def _with_a_place(parameters: Mapping[str, inspect.Parameter], keywords: Mapping[str, Any]) -> dict[str, Any]:
    takes_all = _takes_any_keyword(parameters)
    return {name: value for name, value in keywords.items() if takes_all or name in parameters}


def _takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _plain_prompt(problem: Problem) -> str | list[dict[str, Any]]:
    return problem.prompt if isinstance(problem.prompt, str) else [message.as_dict() for message in problem.prompt]
