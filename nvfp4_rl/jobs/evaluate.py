"""`eval`: the held-out accuracy of a run's newest weights, or of a model."""

import logging
from pathlib import Path
from typing import Any

from nvfp4_rl.checkpoint.saved import latest
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.task import load_task
from nvfp4_rl.distributed.stopping import StopSignal, raising_failures
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import build_buffer, build_model, build_runner, build_sampler, freeze
from nvfp4_rl.jobs.inputs import load_chat, model_folder
from nvfp4_rl.jobs.planning import precision_plans
from nvfp4_rl.jobs.resuming import changes, check_same_model
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.rollout.placement import ColocatedSamplers
from nvfp4_rl.rollout.summaries import eval_metrics

logger = logging.getLogger(__name__)


def evaluate(recipe: Recipe, spec: ModelSpec, device_type: str) -> dict[str, Any]:
    with start_world(Rendezvous.of_job(recipe.launch.timeout), recipe.parallel, device_type) as world:
        weights = weights_to_measure(recipe, spec)
        chat = load_chat(recipe, spec)
        task = load_task(recipe.data, recipe.eval.prompts, chat)
        plan = precision_plans(recipe, spec).sampler
        policy = freeze(build_model(recipe, Blueprint(spec, plan, world.device, recipe.rollout.exact), world, weights))
        runner = build_runner(recipe, build_sampler(recipe, spec, plan, world), chat)
        samplers = ColocatedSamplers(world, runner, frozenset(), StopSignal())
        samplers.update(policy, version=0)
        with raising_failures():
            buffer = build_buffer(recipe, task, samplers)
            groups = buffer.evaluate(task.held_out, recipe.eval.samples, recipe.eval.temperature)
        return {"weights": str(weights)} | eval_metrics(groups, recipe.eval.samples)


def weights_to_measure(recipe: Recipe, spec: ModelSpec) -> Path:
    """Return the run's newest weights, or without a run those of `model.path`."""
    pretrained = Path(recipe.output_dir, "pretrained")
    if saved := latest(Path(recipe.output_dir, "checkpoints")):
        if change := changes(saved, recipe).get("model.path"):
            problem = f"changed from {change}. To measure it and not the run, set another output_dir."
            raise recipe.error("model.path", problem)
        check_same_model(saved, recipe, spec)
        saved.check_sizes(saved.files())
        weights: Path | None = saved.weights
    else:
        weights = pretrained if pretrained.exists() else model_folder(recipe)
    if weights is None:
        raise recipe.error("output_dir", f"{recipe.output_dir} has no checkpoint, and there is no model.path.")
    logger.info(f"Measuring {weights}")
    return weights
