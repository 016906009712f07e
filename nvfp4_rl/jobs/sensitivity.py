"""`sensitivity`: rank the projections on half of the policy's responses, and check the list on the other half."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.distributed.stopping import raising_failures
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.jobs.assembly import Assembly, freeze
from nvfp4_rl.jobs.calibration import own_responses, settle_input_profiles
from nvfp4_rl.jobs.evaluate import newest_policy, task_to_measure, weights_to_measure
from nvfp4_rl.jobs.planning import layout_of_all_ranks, sampler_limits
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.budget import by_layer, last_layers, most_harmed
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.train.divergence import Divergence, Estimate
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Samples
from nvfp4_rl.train.sensitivity import Harms, estimate_harms

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    prompts: int
    tokens: int
    budget: float
    whole_layers: bool
    each_layer: bool


@dataclass(frozen=True)
class Trial:
    """What is left of the KL divergence on the held-out responses, with some projections in BF16."""

    kept: list[Weight]
    kl: Estimate
    above_last_layers: Estimate  # paired, response by response


@dataclass(frozen=True)
class Findings:
    harms: Harms
    held_out_tokens: int
    nothing: Trial
    last_layers: Trial
    listed: Trial
    layers_alone: dict[int, Estimate]  # measured on the responses of `harms`, if that was asked for


def measure_sensitivity(recipe: Recipe, spec: ModelSpec, device_type: str, question: Question) -> Findings:
    if recipe.precision.experts == "bf16":
        raise recipe.error("precision.experts", "there is nothing to measure: name the format that you plan to use.")
    if recipe.lora.rank:
        way_out = "Set lora.rank=0, a new output_dir, and as model.path the base or a BF16 export."
        raise recipe.error("lora.rank", f"this needs the gradients of whole weights. {way_out}")
    plan = resolve(recipe.precision.model_copy(update={"overrides": [], "attention": "bf16", "cache": "bf16"}), spec)
    with start_world(Rendezvous.of_job(recipe.launch.timeout), layout_of_all_ranks(recipe), device_type) as world:
        saved = newest_policy(recipe, spec)
        weights = weights_to_measure(recipe, spec, saved)
        job = Assembly(recipe, spec, world)
        policy = freeze(job.model(job.blueprint(plan, exact=False), weights))
        samples = _responses(job, policy, saved, weights, question)
        if len(samples) < 2:
            raise recipe.error("data", "this needs two training problems: one to rank on, and one to check on.")
        runner = MicroBatchRunner(world, recipe.trainer.micro_batch_tokens, recipe.rollout.temperature)
        ranking, held_out = (samples.select(range(first, len(samples), 2)) for first in (0, 1))
        return _findings(policy, runner, ranking, held_out, question)


def _responses(job: Assembly, policy: LanguageModel, saved: Saved | None, weights: Path, question: Question) -> Samples:
    recipe, world = job.recipe, job.world
    rollout = recipe.rollout
    prompts = 2 * question.prompts
    task = task_to_measure(recipe, job.chat, saved if saved and saved.is_of_rl else None)
    max_tokens = min(question.tokens, rollout.max_tokens)
    max_length = rollout.max_episode_tokens or recipe.data.max_prompt_tokens + max_tokens
    usual = sampler_limits(recipe)
    limits = replace(usual, max_length=max_length, cache_tokens=min(usual.cache_tokens, prompts * (max_length + PAGE)))
    groups = world.sampler_groups(rollout.expert_parallel)
    sampler = Sampler(policy.blueprint, groups, limits, releasable=rollout.release_memory)
    samplers = job.colocated_samplers(sampler, training=Rules(max_tokens, max_length))
    with raising_failures(), closing(samplers):
        settle_input_profiles(recipe, policy, world, samplers, task, saved or Saved.that_holds(weights))
        samplers.update(policy, version=0)
        logger.info(f"Sampling responses to up to {prompts} training prompts")
        return own_responses(recipe, task, samplers, prompts)


def _findings(
    policy: LanguageModel, runner: MicroBatchRunner, ranking: Samples, held_out: Samples, question: Question
) -> Findings:
    logger.info(f"Ranking on {len(ranking)} responses, and checking on {len(held_out)} others")
    harms = estimate_harms(policy, runner, ranking)
    weights = list(harms.sums)
    divergence = Divergence(policy, runner, held_out)
    lists = [
        [],
        last_layers(weights, question.budget),
        most_harmed(harms.values, question.budget, question.whole_layers),
    ]
    sums = [divergence.sums(kept) for kept in lists]
    nothing, by_rule, listed = (
        Trial(kept, divergence.per_token(own), divergence.per_token(own - sums[1]))
        for kept, own in zip(lists, sums, strict=True)
    )
    alone = _each_layer_alone(Divergence(policy, runner, ranking), weights) if question.each_layer else {}
    return Findings(harms, int(divergence.tokens.sum()), nothing, by_rule, listed, alone)


def _each_layer_alone(divergence: Divergence, weights: list[Weight]) -> dict[int, Estimate]:
    alone = {}
    for layer in by_layer(weights):
        logger.info(f"Measuring with only layer {layer} quantized")
        alone[layer] = divergence.per_token(divergence.sums([weight for weight in weights if weight.layer != layer]))
    return alone
