"""Jobs that measure a model and change nothing: `eval` and `sensitivity`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.resuming import changes, check_architecture
from nvfp4_rl.config.saved import Saved, latest
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.parallel import Rendezvous, World, start_world
from nvfp4_rl.precision.inventory import Weight
from nvfp4_rl.tasks.task import Task, load_task
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.rollouts import Rollouts
from nvfp4_rl.train.samplers import ColocatedSamplers
from nvfp4_rl.train.sensitivity import harm_by_projection
from nvfp4_rl.train.stopping import Stopped, StopSignal
from nvfp4_rl.train.summaries import eval_metrics
from nvfp4_rl.train.workbench import Workbench

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Subject:
    world: World
    weights: Path
    model: LanguageModel
    task: Task
    samplers: ColocatedSamplers


def evaluate(recipe: Recipe, device_type: str) -> dict[str, Any]:
    with _subject(recipe, device_type) as subject:
        groups = Rollouts(recipe, subject.task, subject.samplers).evaluate()
        return {"weights": str(subject.weights)} | eval_metrics(groups, recipe.eval.samples)


def measure_sensitivity(recipe: Recipe, device_type: str, prompts: int, tokens: int) -> dict[Weight, float]:
    """Quantize every routed expert, sample responses to training prompts, and measure on those."""
    if recipe.precision.experts == "bf16":
        raise recipe.error("precision.experts", "there is nothing to measure: name the format that you plan to use.")
    precision = recipe.precision.model_copy(update={"overrides": []})
    short = {"max_tokens": min(tokens, recipe.rollout.max_tokens), "exact": False, "precision": None}
    overrides = {
        "precision": precision,
        "rollout": recipe.rollout.model_copy(update=short | {"prompts": prompts, "max_staleness": 0}),
        "eval": recipe.eval.model_copy(
            update={"samples": 1, "temperature": recipe.rollout.temperature, "max_tokens": None}
        ),
        "trainer": recipe.trainer.model_copy(update={"recompute": False, "spec": "nvfp4_rl"}),
    }
    recipe = recipe.model_copy(update=overrides)
    with _subject(recipe, device_type) as subject:
        problems = Random(recipe.seed).sample(subject.task.train, min(prompts, len(subject.task.train)))
        groups = Rollouts(recipe, replace(subject.task, held_out=problems), subject.samplers).evaluate()
        subject.samplers.pause()
        samples = [Sample(np.array(t.tokens), np.array(t.sampled)) for group in groups for t in group.trajectories]
        passes = Passes(subject.world, recipe.trainer.micro_batch_tokens, recipe.rollout.temperature)
        return harm_by_projection(subject.model, passes, samples)


@contextmanager
def _subject(recipe: Recipe, device_type: str) -> Iterator[_Subject]:
    """Load the run's newest weights, or without a run those of `model.path`, in the sampler's precision."""
    saved, pretrained = latest(Path(recipe.output_dir, "checkpoints")), Path(recipe.output_dir, "pretrained")
    with start_world(Rendezvous.of_job(recipe.launch.timeout), recipe.parallel, device_type) as world:
        bench = Workbench(recipe, world, StopSignal())
        weights = _saved_weights(saved, bench) if saved else pretrained if pretrained.exists() else bench.source
        if weights is None:
            raise recipe.error("output_dir", f"{recipe.output_dir} has no checkpoint, and there is no model.path.")
        logger.info(f"Measuring {weights}")
        task, model = load_task(recipe, bench.chat), bench.frozen_model("rollout", weights)
        samplers = ColocatedSamplers(world, bench.player(), frozenset(), bench.stop)
        samplers.update(model, version=0)
        try:
            yield _Subject(world, weights, model, task, samplers)
        except Stopped as stopped:
            raise stopped.failure or stopped from None


def _saved_weights(saved: Saved, bench: Workbench) -> Path:
    recipe = bench.recipe
    if change := changes(saved, recipe).get("model.path"):
        raise recipe.error(
            "model.path", f"changed from {change}. To measure it and not the run, set another output_dir."
        )
    check_architecture(saved, recipe, bench.architecture)
    saved.check_sizes(saved.files())
    return saved.weights
