"""One RL run in one process, on rollouts that are all equally old. It prints its metrics as JSON.

With real overlap the age depends on the speed of sampler and trainer, which differs between the precisions compared.
"""

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from nvfp4_rl.commands.machine import device_type
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import Rendezvous, World, start_world
from nvfp4_rl.jobs.assembly import build_buffer, build_dealer, build_learner, build_runner, build_sampler, build_trainer
from nvfp4_rl.jobs.calibration import settle_input_profiles
from nvfp4_rl.jobs.inputs import load_chat, model_folder, task_of
from nvfp4_rl.jobs.planning import model_spec, precision_plans
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.placement import ColocatedSamplers
from nvfp4_rl.rollout.summaries import eval_metrics
from nvfp4_rl.train.loop import take_step
from nvfp4_rl.train.phases import Phases


class _Eager(ColocatedSamplers):
    """It plays each problem as it starts, so the problems in flight set the age of what a step trains on."""

    _played: tuple[Group, ...] = ()

    def start(self, assignments: Sequence[Assignment]) -> None:
        if assignments:
            super().start(assignments)
            self._played += tuple(super().wait())

    def wait(self) -> list[Group]:
        played, self._played = self._played, ()
        return list(played)


def stale_run(recipe: Recipe, world: World) -> dict[str, list[dict[str, Any]]]:
    spec = model_spec(recipe)
    plans = precision_plans(recipe, spec)
    chat = load_chat(recipe, spec)
    task = task_of(recipe, chat, None)
    learner = build_learner(recipe, build_trainer(recipe, spec, world, model_folder(recipe)), reference=None)
    runner = build_runner(recipe, build_sampler(recipe, spec, plans.sampler, world), chat)
    steps = []
    evaluations = []
    with closing(_Eager(world, runner, build_dealer(recipe, chat, 1), plans.frozen, StopSignal())) as samplers:
        settle_input_profiles(recipe, learner.policy, world, samplers, task, None)
        samplers.update(learner.policy, version=0)
        buffer = build_buffer(recipe, task, samplers)
        for step in range(recipe.steps + 1):
            if step:
                steps.append({"step": step} | take_step(step, buffer, learner, Phases(world, None))[1])
            if step % (recipe.eval.every or recipe.steps) == 0 or step == recipe.steps:
                by_set = buffer.evaluate(task.held_out, recipe.eval.temperature, step)
                evaluations.append({"step": step} | eval_metrics(by_set))
    return {"steps": steps, "evaluations": evaluations}


def main() -> None:
    recipe = load_recipe(sys.argv[1], sys.argv[2:])
    with start_world(Rendezvous.alone(), Parallel(), device_type(recipe)) as world:
        print(json.dumps(stale_run(recipe, world)))


if __name__ == "__main__":
    main()
