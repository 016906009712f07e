"""The job's own sampler, trainer and RL step, run as rank 0 of many."""

import gc
import logging
import resource
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from nvfp4_rl.checkpoint.speculators import StoredDrafter
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.drafters.block_weights import DrafterWeights
from nvfp4_rl.engine.limits import PREFILL_TOKENS
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.block_drafter import DrafterSpec
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import Assembly, build_buffer
from nvfp4_rl.jobs.rehearse import fakes
from nvfp4_rl.jobs.rehearse.card import Card
from nvfp4_rl.jobs.rehearse.collectives import BACKEND, fill_at_random
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.quant.input_profile import random_profile
from nvfp4_rl.rollout.episodes import Recording
from nvfp4_rl.rollout.samplers import Samplers
from nvfp4_rl.rollout.weight_updates import empty_parts, load_weights, update_drafter
from nvfp4_rl.train.loop import take_step
from nvfp4_rl.train.phases import Phases, explaining_full_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rehearsal:
    steps: list[dict[str, Any]]  # the metrics of each
    sampler: dict[str, Any]  # with overlap a sampler rank's rollout, and always the longest prefill
    card: Card | None
    host_peak: int  # bytes


class WithRandomPrompts(Assembly):
    mtp_folder = teacher_folder = None  # so those are random too

    @cached_property
    def chat(self) -> Chat:
        return fakes.chat(self.recipe, self.spec)

    def stored_drafter(self, spec: DrafterSpec) -> StoredDrafter:
        return StoredDrafter(DrafterWeights.random(spec, self.recipe.seed), {})


def rehearse(
    recipe: Recipe, spec: ModelSpec, device_type: str, steps: int, card_size: float, held_for_nccl: float
) -> Rehearsal:
    ranks = Rendezvous(dist.HashStore(), 0, recipe.trainer_ranks)
    with explaining_full_memory(), start_world(ranks, recipe.parallel, device_type, BACKEND) as world:
        job = WithRandomPrompts(recipe, spec, world)
        plans = job.plans
        card = Card(card_size, held_for_nccl) if device_type == "cuda" else None
        with card.watching() if card else nullcontext():
            sampler_phase = Phases(world, card)
            if recipe.sampler_ranks:
                played = _as_a_sampler_rank(job, sampler_phase)
                _free_memory()
                absent = fakes.AbsentSamplers(played, plans.sampler, recipe.rollout.expert_parallel)
                metrics = list(train(job, absent, steps, card))
            else:
                sampler = job.sampler()
                runner = fakes.runner(recipe, sampler)
                samplers = fakes.OneOfManySamplers(runner, fakes.balancer(recipe), plans.frozen)
                metrics = list(train(job, samplers, steps, card))
                _prefill_the_longest(sampler, sampler_phase)
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return Rehearsal(metrics, sampler_phase.metrics(), card, host_peak)


def train(job: Assembly, samplers: Samplers, steps: int, card: Card | None) -> Iterator[dict[str, Any]]:
    """Yield each step's metrics."""
    samplers.pause()
    policy = job.policy(None, samplers, fakes.OneOfManyRunner)
    _spread_routing(policy.model)
    policy.trainer.optimizer.reload_model_params()
    searched = [*job.plans.trainer.searched, *job.plans.sampler.searched]
    policy.model.use_input_profiles({each.name: random_profile(*each.shape[::2]) for each in searched})
    learner = job.learner(policy, start=None)
    policy.sync_weights()
    buffer = build_buffer(job.recipe, fakes.TASK, policy)
    for step in range(1, steps + 1):
        metrics = take_step(step, policy, buffer, learner, Phases(job.world, card)).metrics
        logger.info(f"Step {step} of {steps} took {metrics['seconds']:.1f} s")
        yield metrics


def _as_a_sampler_rank(job: Assembly, phase: Phases) -> list[Recording]:
    recipe, sampler = job.recipe, job.sampler()
    with sampler.updating(version=0) as model:
        plan = model.blueprint.plan
        ep_size = recipe.rollout.expert_parallel
        arriving = (
            (name, empty_parts(choice, plan, model.blueprint, ep_size)) for name, choice in plan.choices.items()
        )
        load_weights(model, ((name, list(map(fill_at_random, parts))) for name, parts in arriving))
        _spread_routing(model)
    update_drafter(sampler, job.fixed_drafter())
    logger.info("A sampler rank's rollout")
    with phase("rollout"):
        played = fakes.play(fakes.runner(recipe, sampler), fakes.first_shards(recipe))
    _prefill_the_longest(sampler, phase)
    return played


def _prefill_the_longest(sampler: Sampler, phase: Phases) -> None:
    """The sampler's largest pass, as when an evaluation's preempted sequences return."""
    length = sampler.limits.max_length - 1
    vocabulary = sampler.model.blueprint.spec.vocabulary
    prompts = torch.randint(vocabulary, (max(PREFILL_TOKENS // length, 1), length)).tolist()
    with phase("longest_prefill"):
        sampler.generate(Request(prompt, seeds=[0], max_tokens=1) for prompt in prompts)


def _spread_routing(model: LanguageModel) -> None:
    """With small embeddings, random layers give all tokens nearly the same state, and so the same few experts."""
    model.embedding.word_embeddings.weight.data.normal_()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
