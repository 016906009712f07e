"""`sensitivity`: quantize every routed expert, sample responses to training prompts, and measure the harm on those."""

from contextlib import closing
from pathlib import Path
from random import Random

import numpy as np

from nvfp4_rl.checkpoint.saved import latest
from nvfp4_rl.config.recipe import PAGE_TOKENS, Recipe
from nvfp4_rl.data.task import HeldOutSet, Task
from nvfp4_rl.distributed.stopping import StopSignal, raising_failures
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.engine.sampler import Limits, Sampler
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weights import Weight
from nvfp4_rl.jobs.assembly import build_blueprint, build_buffer, build_dealer, build_model, build_runner, freeze
from nvfp4_rl.jobs.evaluate import task_to_measure, weights_to_measure
from nvfp4_rl.jobs.inputs import load_chat
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.rollout.placement import ColocatedSamplers
from nvfp4_rl.rollout.runner import Rules
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.sensitivity import harm_by_projection


def measure_sensitivity(
    recipe: Recipe, spec: ModelSpec, device_type: str, prompts: int, tokens: int
) -> dict[Weight, float]:
    if recipe.precision.experts == "bf16":
        raise recipe.error("precision.experts", "there is nothing to measure: name the format that you plan to use.")
    if recipe.lora.rank:
        problem = "this needs the gradients of whole weights. Set lora.rank=0, and as model.path the base or an export."
        raise recipe.error("lora.rank", problem)
    rollout = recipe.rollout
    plan = resolve(recipe.precision.model_copy(update={"overrides": []}), spec)
    max_tokens = min(tokens, rollout.max_tokens)
    max_length = rollout.max_episode_tokens or recipe.data.max_prompt_tokens + max_tokens
    with start_world(Rendezvous.of_job(recipe.launch.timeout), recipe.parallel, device_type) as world:
        saved = latest(Path(recipe.output_dir, "checkpoints"))
        weights = weights_to_measure(recipe, spec, saved)
        chat = load_chat(recipe, spec)
        task = task_to_measure(recipe, chat, saved)
        blueprint = build_blueprint(recipe, spec, plan, world, exact=False)
        policy = freeze(build_model(recipe, blueprint, world, weights))

        limits = Limits(rollout.max_batch, max_length, min(recipe.cache_tokens, prompts * (max_length + PAGE_TOKENS)))
        sampler = Sampler(blueprint, world.team(rollout.expert_parallel), limits, releasable=rollout.release_memory)
        runner = build_runner(recipe, sampler, chat, evaluation=Rules(max_tokens, max_length))
        samplers = ColocatedSamplers(world, runner, build_dealer(recipe, chat, world.size), frozenset(), StopSignal())
        samplers.update(policy, version=0)
        with raising_failures(), closing(samplers):
            sets = _some_training_problems(task, prompts, recipe.seed)
            by_set = build_buffer(recipe, task, samplers).evaluate(sets, rollout.temperature, step=0)
        samplers.pause()

        groups = [group for groups in by_set.values() for group in groups]
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        samples = [Sample(np.array(each.tokens), np.array(each.sampled), held=each.held) for each in trajectories]
        return harm_by_projection(
            policy, Passes(world, recipe.trainer.micro_batch_tokens, rollout.temperature), samples
        )


def _some_training_problems(task: Task, count: int, seed: int) -> list[HeldOutSet]:
    """Each set gives its share by weight."""
    total = sum(each.weight for each in task.training)
    sets = []
    for each in task.training:
        usable = each.usable
        share = min(max(round(count * each.weight / total), 1), len(usable))
        sets.append(HeldOutSet(each.origin, Random(seed).sample(usable, share), samples=1))
    return sets
