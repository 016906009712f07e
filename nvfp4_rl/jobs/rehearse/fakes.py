"""Fakes of the task, and of the other ranks' share of a step's episodes and scores."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random
from typing import Any

import torch

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.data.task import Task, TrainingSet
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.problem import Problem, Prompt
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import sharing_a_prompt
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.rollout.episodes import Assignment, Group, Recording
from nvfp4_rl.rollout.prefixes import Prefix
from nvfp4_rl.rollout.runner import EpisodeRunner
from nvfp4_rl.rollout.samplers import LoadBalancer, Samplers
from nvfp4_rl.rollout.weight_updates import gather_on_first_rank, update_drafter, update_sampler
from nvfp4_rl.train.micro_batches import MicroBatchRunner, Scores
from nvfp4_rl.train.samples import Sample, Samples

PROBLEMS = [Problem(str(number), "") for number in range(1 << 12)]
TASK = Task([TrainingSet(SetSpec(), PROBLEMS)])
_LEAST_GAIN = 1.01  # in a micro-batch's tokens, for which a prompt is made shorter


def sequence_shape(recipe: Recipe) -> tuple[int, int]:
    """Return the tokens of each prompt and response: the longest, unless a shorter prompt fills micro-batches more."""
    longest = recipe.longest_sequence
    budget = recipe.trainer.micro_batch_tokens * recipe.parallel.context
    prompt = min(recipe.data.max_prompt_tokens, longest - 1)
    response = longest - prompt
    inputs = longest - 1  # a sequence's last token is never one
    fewer = budget // -(-budget // inputs)
    is_fuller = _largest_micro_batch(recipe, fewer, budget) > _LEAST_GAIN * _largest_micro_batch(recipe, inputs, budget)
    return (fewer + 1 - response if is_fuller and fewer >= response else prompt), response


def _largest_micro_batch(recipe: Recipe, inputs: int, budget: int) -> int:
    """Return its tokens. A rank spreads its share of an update evenly over the fewest micro-batches."""
    replicas = recipe.trainer_ranks // recipe.parallel.pipeline // recipe.parallel.context
    sequences = -(-recipe.rollout.prompts * recipe.rollout.samples // (recipe.algorithm.mini_batches * replicas))
    micro_batches = -(-sequences // max(budget // inputs, 1))
    return -(-sequences // micro_batches) * inputs


def balancer(recipe: Recipe) -> LoadBalancer:
    prompt, _ = sequence_shape(recipe)
    return LoadBalancer(recipe.samplers, lambda assignment: sharing_a_prompt(recipe, assignment.samples, prompt))


def first_shards(recipe: Recipe) -> list[Assignment]:
    """Return the first sampler's shards of the problems in flight. No other has more."""
    rollout = recipe.rollout
    problems = enumerate(islice(cycle(PROBLEMS), rollout.prompts_in_flight))
    assignments = [Assignment(number, problem, rollout.samples, rollout.temperature, 0) for number, problem in problems]
    return balancer(recipe).assign(assignments)[0]


def chat(recipe: Recipe, spec: ModelSpec) -> Chat:
    return _RandomPrompts(
        None, frozenset(), template=False, length=sequence_shape(recipe)[0], vocabulary=spec.vocabulary
    )


def runner(recipe: Recipe, sampler: Sampler) -> EpisodeRunner:
    """Return one in which every response runs to its limit."""
    prompt, response = sequence_shape(recipe)
    workers = Workers([SetSpec().scoring], recipe.data.concurrency, recipe.data.timeout)
    rules = Rules(response, prompt + response, recipe.rollout.top_k, recipe.rollout.top_p, records_sets=True)
    return EpisodeRunner(sampler, chat(recipe, sampler.model.blueprint.spec), workers, rules, rules, recipe.steps)


def play(runner: EpisodeRunner, assignments: Sequence[Assignment]) -> list[Recording]:
    for assignment in assignments:
        runner.start(assignment)
    groups = []
    while runner.busy:
        groups += runner.step()
    groups.sort(key=lambda group: group.assignment.number)
    return [Recording(each, group.payloads[each.key]) for group in groups for each in group.trajectories]


@dataclass(frozen=True, kw_only=True)
class _RandomPrompts(Chat):
    length: int
    vocabulary: int

    def opening(self, messages: Prompt, *_: Any, **__: Any) -> list[int]:
        return Random(str(messages)).choices(range(self.vocabulary), k=self.length)

    def opened_thought(self, *_: Any, **__: Any) -> str:
        return ""

    def _said(self, tokens: list[int], *_: Any, **__: Any) -> str:
        return ""


class _Samplers(Samplers):
    def __init__(self) -> None:
        super().__init__()
        self._started: list[Assignment] = []

    def start(self, assignments: Sequence[Assignment]) -> None:
        self._started += assignments

    def _answered_with(self, played: list[Recording]) -> list[Group]:
        """Fill the started groups with copies. Each gets two rewards, so none is dropped. No payload has an owner."""
        copies = cycle(played)
        groups = [Group(assignment, []) for assignment in self._started]
        for group in groups:
            for sample, copy in zip(group.assignment.to_play, copies, strict=False):
                group.trajectories.append(trajectory := replace(copy.trajectory, sample=sample, reward=sample % 2))
                group.payloads[trajectory.key] = copy.payload
        self._started = []
        return groups


class OneOfManySamplers(_Samplers):
    """This rank plays the shards that it is given, and copies of those episodes stand in for the others."""

    def __init__(self, runner: EpisodeRunner, balancer: LoadBalancer, frozen: frozenset[str]) -> None:
        super().__init__()
        self._runner = runner
        self._balancer = balancer
        self._frozen = frozen

    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        update_sampler(self._runner.sampler, model, version, self._frozen)
        update_drafter(self._runner.sampler, self.drafter_weights)

    def _receive(self) -> list[Group]:
        return self._answered_with(play(self._runner, self._balancer.assign(self._started)[0]))

    def pause(self) -> None:
        self._runner.sampler.release()


class AbsentSamplers(_Samplers):
    """With overlap: the weights are gathered for samplers on other ranks, whose episodes were played beforehand."""

    def __init__(self, played: list[Recording], plan: PrecisionPlan, ep_size: int) -> None:
        super().__init__()
        self._plan = plan
        self._ep_size = ep_size
        self._played = played
        for each in played:  # other weights sampled them, so they must not count towards the gap
            each.trajectory.versions = Counter({-1: each.trajectory.loss_tokens})
            for segment in each.payload.segments:
                segment.versions = [-1] * len(segment.versions)

    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        deque(gather_on_first_rank(model, self._plan, frozenset(), self._ep_size), maxlen=0)
        if self.drafter_weights:
            self.drafter_weights()

    def _receive(self) -> list[Group]:
        return self._answered_with(self._played)


class OneOfManyRunner(MicroBatchRunner):
    """What other ranks would have computed is made up."""

    def _all_statistics(self, local: list[dict[str, float]]) -> list[dict[str, float]]:
        no_gap = {"gap_sum": 0.0, "gap_max": 0.0, "gap_tokens": 0.0}
        if self.world.context.size() > 1:  # most keys were made up
            local = [part | no_gap for part in local]
        return local or [{"loss": 0.0, **no_gap}]  # a first stage has none

    def _prefixes(self, model: LanguageModel, samples: Samples) -> list[Prefix | None]:
        return [None] * len(samples)  # copies would share more than real samples do

    def _own_scores(self, local: list[tuple[int, Scores]], samples: Samples) -> dict[int, Scores]:
        like = local[0][1] if local else {}
        return {number: _made_up_scores(sample, like) for number, sample in samples.own.items()} | dict(local)


def _made_up_scores(sample: Sample, like: Scores) -> Scores:
    zeros = torch.zeros(len(sample.loss_positions))
    others = {name: values.new_zeros(len(zeros), *values.shape[1:]) for name, values in like.items()}
    return others | {"logprobs": sample.columns.get("sampler_logprobs", zeros), "entropy": zeros, "values": zeros}
