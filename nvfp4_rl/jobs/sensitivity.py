"""`sensitivity`: quantize every routed expert, sample responses to training prompts, and measure the harm on those."""

from random import Random

import numpy as np

from nvfp4_rl.config.recipe import PAGE_TOKENS, Recipe
from nvfp4_rl.data.task import load_task
from nvfp4_rl.distributed.stopping import StopSignal, raising_failures
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.engine.sampler import Limits, Sampler
from nvfp4_rl.envs.loading import load_environment
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weights import Weight
from nvfp4_rl.jobs.assembly import build_buffer, build_model, freeze
from nvfp4_rl.jobs.evaluate import weights_to_measure
from nvfp4_rl.jobs.inputs import load_chat
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.rollout.episodes import EpisodeRunner, Rules
from nvfp4_rl.rollout.placement import ColocatedSamplers
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.sensitivity import harm_by_projection


def measure_sensitivity(
    recipe: Recipe, spec: ModelSpec, device_type: str, prompts: int, tokens: int
) -> dict[Weight, float]:
    if recipe.precision.experts == "bf16":
        raise recipe.error("precision.experts", "there is nothing to measure: name the format that you plan to use.")
    rollout = recipe.rollout
    plan = resolve(recipe.precision.model_copy(update={"overrides": []}), spec)
    max_tokens = min(tokens, rollout.max_tokens)
    max_length = rollout.max_episode_tokens or recipe.data.max_prompt_tokens + max_tokens
    with start_world(Rendezvous.of_job(recipe.launch.timeout), recipe.parallel, device_type) as world:
        weights = weights_to_measure(recipe, spec)
        chat = load_chat(recipe, spec)
        task = load_task(recipe.data, recipe.eval.prompts, chat)
        blueprint = Blueprint(spec, plan, world.device, exact=False)
        policy = freeze(build_model(recipe, blueprint, world, weights))

        limits = Limits(rollout.max_batch, max_length, min(recipe.cache_tokens, prompts * (max_length + PAGE_TOKENS)))
        sampler = Sampler(blueprint, world.alone, limits, releasable=rollout.release_memory)
        rules = Rules(load_environment(recipe.data, recipe.eval.environment_kwargs), max_tokens, max_length)
        samplers = ColocatedSamplers(world, EpisodeRunner(sampler, chat, {True: rules}), frozenset(), StopSignal())
        samplers.update(policy, version=0)
        problems = Random(recipe.seed).sample(task.train, min(prompts, len(task.train)))
        with raising_failures():
            groups = build_buffer(recipe, task, samplers).evaluate(problems, 1, rollout.temperature)
        samplers.pause()

        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        samples = [Sample(np.array(trajectory.tokens), np.array(trajectory.sampled)) for trajectory in trajectories]
        return harm_by_projection(
            policy, Passes(world, recipe.trainer.micro_batch_tokens, rollout.temperature), samples
        )
