"""Stand-ins for the task, and for the other ranks' share of a step's episodes and scores."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random
from typing import Any

import torch

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.sets import Origin
from nvfp4_rl.data.task import Task, TrainingSet
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.problem import Problem, Prompt
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.jobs.assembly import sharing_a_prompt
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.rollout.dealing import Dealer
from nvfp4_rl.rollout.episodes import Assignment, Group, Trajectory
from nvfp4_rl.rollout.runner import EpisodeRunner, Rules
from nvfp4_rl.rollout.weight_updates import gather_on_first_rank, update_sampler
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes, Scores

PROBLEMS = [Problem(str(number), "") for number in range(1 << 12)]
TASK = Task([TrainingSet(Origin(), PROBLEMS)])


def sequence_shape(recipe: Recipe) -> tuple[int, int]:
    """Return the tokens of each prompt and response: the longest response, and a prompt that fills micro-batches."""
    longest = recipe.longest_sequence
    budget = recipe.trainer.micro_batch_tokens
    prompt = min(recipe.data.max_prompt_tokens, longest - 1)
    response = longest - prompt
    # A sequence's last token is never an input.
    filling = budget // -(-budget // (longest - 1)) + 1 - response
    return (filling if 0 < filling < prompt else prompt), response


def dealer(recipe: Recipe) -> Dealer:
    prompt, _ = sequence_shape(recipe)
    return Dealer(recipe.samplers, lambda assignment: sharing_a_prompt(recipe, assignment.samples, prompt))


def first_hand(recipe: Recipe) -> list[Assignment]:
    """Return the first sampler's pieces of the problems in flight. No other has more."""
    rollout = recipe.rollout
    problems = enumerate(islice(cycle(PROBLEMS), rollout.prompts_in_flight))
    assignments = [Assignment(number, problem, rollout.samples, rollout.temperature, 0) for number, problem in problems]
    return dealer(recipe).deal(assignments)[0]


def runner(recipe: Recipe, sampler: Sampler) -> EpisodeRunner:
    """Every response runs to its limit."""
    prompt, response = sequence_shape(recipe)
    vocabulary = sampler.model.blueprint.spec.vocabulary
    chat = _RandomPrompts(None, frozenset(), template=False, length=prompt, vocabulary=vocabulary)
    workers = Workers([Origin().scoring], recipe.data.concurrency, recipe.data.timeout)
    return EpisodeRunner(sampler, chat, workers, {False: Rules(response, prompt + response)}, recipe.steps)


def play(runner: EpisodeRunner, assignments: Sequence[Assignment]) -> list[Trajectory]:
    for assignment in assignments:
        runner.start(assignment)
    groups = []
    while runner.busy:
        groups += runner.step()
    groups.sort(key=lambda group: group.assignment.number)
    return [trajectory for group in groups for trajectory in group.trajectories]


@dataclass(frozen=True, kw_only=True)
class _RandomPrompts(Chat):
    length: int
    vocabulary: int

    def opening(self, messages: Prompt, *_: Any, **__: Any) -> list[int]:
        return Random(str(messages)).choices(range(self.vocabulary), k=self.length)

    def opened_thought(self, *_: Any, **__: Any) -> str:
        return ""

    def reply(self, tokens: list[int], *_: Any, **__: Any) -> str:
        return ""


class _Samplers:
    def __init__(self) -> None:
        self._started: list[Assignment] = []

    def start(self, assignments: Sequence[Assignment]) -> None:
        self._started += assignments

    def close(self) -> None:
        pass

    def _answered_with(self, played: list[Trajectory]) -> list[Group]:
        """Every group gets two rewards, so that none is dropped. No trajectory has a holder, so none is sent."""
        copies = cycle(played)
        groups = [
            Group(assignment, [replace(next(copies), sample=each, reward=each % 2) for each in assignment.to_play])
            for assignment in self._started
        ]
        self._started = []
        return groups


class OneOfManySamplers(_Samplers):
    """This rank plays the hand that it is dealt, and copies of those episodes stand in for the others."""

    def __init__(self, runner: EpisodeRunner, dealer: Dealer, frozen: frozenset[str]) -> None:
        super().__init__()
        self._runner = runner
        self._dealer = dealer
        self._frozen = frozen

    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        update_sampler(self._runner.sampler, model, version, self._frozen)

    def wait(self) -> list[Group]:
        return self._answered_with(play(self._runner, self._dealer.deal(self._started)[0]))

    def pause(self) -> None:
        self._runner.sampler.release()


class AbsentSamplers(_Samplers):
    """With overlap: the weights are gathered for samplers on other ranks, whose episodes were played beforehand."""

    def __init__(self, played: list[Trajectory], plan: PrecisionPlan, team: int) -> None:
        super().__init__()
        self._plan = plan
        self._team = team
        # Other weights sampled them, so they must not count towards the gap.
        self._played = [replace(trajectory, versions=[-1] * len(trajectory.versions)) for trajectory in played]

    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        deque(gather_on_first_rank(model, self._plan, frozenset(), self._team), maxlen=0)

    def wait(self) -> list[Group]:
        return self._answered_with(self._played)

    def pause(self) -> None:
        pass


class OneOfManyPasses(Passes):
    """What other ranks would have computed is made up."""

    def _all_statistics(self, local: list[dict[str, float]]) -> list[dict[str, float]]:
        return local or [{"loss": 0.0, "gap_sum": 0.0, "gap_max": 0.0, "gap_tokens": 0.0}]  # a first stage has none

    def _all_scores(self, local: list[tuple[int, Scores]], samples: Sequence[Sample]) -> list[Scores]:
        own = dict(local)
        return [own.get(number) or _made_up_scores(sample) for number, sample in enumerate(samples)]


def _made_up_scores(sample: Sample) -> Scores:
    zeros = torch.zeros(len(sample.scored))
    return {"logprobs": sample.columns.get("sampled", zeros), "entropy": zeros, "values": zeros}
