"""One RL run in one process, on rollouts that are all equally old. It prints its metrics as JSON.

With real overlap the age depends on the speed of sampler and trainer, which differs between the precisions compared.
"""

import argparse
import json
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.commands.machine import device_type
from nvfp4_rl.commands.starting import entered
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import Rendezvous, World, start_world
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.jobs.assembly import Assembly, build_buffer, build_evaluation, build_load_balancer
from nvfp4_rl.jobs.calibration import settle_input_profiles
from nvfp4_rl.jobs.inputs import model_folder, task_of, with_commits
from nvfp4_rl.jobs.planning import model_spec
from nvfp4_rl.model.projection import Linear
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.samplers import ColocatedSamplers
from nvfp4_rl.rollout.summaries import eval_metrics
from nvfp4_rl.train.loop import take_step
from nvfp4_rl.train.phases import Phases


class _Eager(ColocatedSamplers):
    """It plays each problem as it starts, so the problems in flight set the age of what a step trains on.

    A problem that starts after `last_useful_step` waits, since the run will end before its turn comes.
    """

    def __init__(self, job: Assembly, sampler: Sampler, last_useful_step: int) -> None:
        runner, balancer = job.episode_runner(sampler), build_load_balancer(job.recipe, job.chat, 1)
        super().__init__(job.world, runner, balancer, job.plans.frozen, StopSignal())
        self._last_useful_step = last_useful_step
        self._played: list[Group] = []
        self._waiting: list[Assignment] = []

    def start(self, assignments: Sequence[Assignment]) -> None:
        if any(each.step > self._last_useful_step and not each.evaluating for each in assignments):
            self._waiting += assignments
        elif assignments:
            self._play(assignments)

    def _receive(self) -> list[Group]:
        if not self._played:  # a dropped group has brought their turn forward
            self._play(self._waiting)
            self._waiting = []
        played, self._played = self._played, []
        return played

    def _play(self, assignments: Sequence[Assignment]) -> None:
        super().start(assignments)
        self._played += super()._receive()


def reverse_sums(model: torch.nn.Module) -> None:
    """Make its BF16 projections add up their terms last to first, so that they round as another engine's might.

    `rollout.exact=false` allows such differences, but at a small model's shapes cuBLAS keeps to our order.
    """
    for module in model.modules():
        if isinstance(module, Linear):
            module.multiply = partial(_multiply_in_reverse, module)  # type: ignore[method-assign]


def _multiply_in_reverse(
    linear: Linear, x: Tensor, dtype: torch.dtype, onto: Tensor | None
) -> tuple[Scaled, list[Tensor]]:
    # Not by the back end, whose kernel for few rows would read the weights in a graph before they are flipped.
    product = x.flip(1).to(dtype) @ linear.current().flip(1).to(dtype).T
    return Scaled(product if onto is None else onto + product), [x]


def stale_run(recipe: Recipe, world: World, reverses_sums: bool = False) -> dict[str, list[dict[str, Any]]]:
    recipe = with_commits(recipe)
    job = Assembly(recipe, model_spec(recipe), world)
    task = task_of(recipe, job.chat, None)
    sampler = job.sampler()
    if reverses_sums:
        reverse_sums(sampler.model)
    steps = []
    evaluations = []
    with closing(_Eager(job, sampler, max(recipe.steps - 1 - recipe.rollout.max_staleness, 0))) as samplers:
        policy = job.policy(model_folder(recipe), samplers)
        learner = job.learner(policy, model_folder(recipe))
        settle_input_profiles(recipe, policy.model, world, samplers, task, None)
        buffer = build_buffer(recipe, task, policy)
        evaluation = build_evaluation(recipe, task.held_out, recipe.eval.temperature)
        for step in range(recipe.steps + 1):
            if step:
                steps.append({"step": step} | take_step(step, policy, buffer, learner, Phases(world, None)).metrics)
            if step % (recipe.eval.every or recipe.steps) == 0 or step == recipe.steps:
                evaluations.append({"step": step} | eval_metrics(evaluation.play(policy.sample, step)))
    return {"steps": steps, "evaluations": evaluations}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stale_run", description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--reverse-sums", action="store_true", help="in the sampler, so that it is surely inexact")
    options = parser.parse_intermixed_args()
    recipe = entered(load_recipe(options.recipe, options.settings))
    with start_world(Rendezvous.alone(), Parallel(), device_type(recipe)) as world:
        print(json.dumps(stale_run(recipe, world, options.reverse_sums)))


if __name__ == "__main__":
    main()
