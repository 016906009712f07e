"""The job's own sampler, trainer and RL step, run as rank 0 of many."""

import gc
import logging
import resource
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from nvfp4_rl.config.recipe import PREFILL_TOKENS, Recipe
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.parallel import Rendezvous, start_world
from nvfp4_rl.rehearsal import stand_ins
from nvfp4_rl.rehearsal.card import Card
from nvfp4_rl.rehearsal.collectives import BACKEND, fill_at_random
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.requests import Request
from nvfp4_rl.rollout.sampler import Sampler
from nvfp4_rl.rollout.weight_updates import empty_parts, load_weights
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.loop import take_step
from nvfp4_rl.train.phases import Phases, explaining_full_memory
from nvfp4_rl.train.rollouts import Rollouts
from nvfp4_rl.train.samplers import Samplers
from nvfp4_rl.train.stopping import StopSignal
from nvfp4_rl.train.workbench import Workbench

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rehearsal:
    steps: list[dict[str, Any]]  # the metrics of each
    sampler: dict[str, Any]  # with overlap a sampler rank's rollout, and always the longest prefill
    card: Card | None
    host_peak: int  # bytes


def rehearse(recipe: Recipe, device_type: str, steps: int, card_size: float, held_for_nccl: float) -> Rehearsal:
    ranks = Rendezvous(dist.HashStore(), 0, recipe.trainer_ranks)
    with explaining_full_memory(), start_world(ranks, recipe.parallel, device_type, BACKEND) as world:
        bench = Workbench(recipe, world, StopSignal())
        card = Card(card_size, held_for_nccl) if device_type == "cuda" else None
        with card.watching() if card else nullcontext():
            sampler_phase = Phases(world, card)
            if recipe.sampler_ranks:
                played = _as_a_sampler_rank(bench, sampler_phase)
                _free_memory()
                metrics = _train(
                    bench, stand_ins.AbsentSamplers(played, bench.blueprint("rollout").policy), steps, card
                )
            else:
                player = stand_ins.player(recipe, bench.sampler())
                metrics = _train(bench, stand_ins.OneOfManySamplers(player, world.size, bench.frozen), steps, card)
                _prefill_the_longest(player.sampler, sampler_phase)
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return Rehearsal(metrics, sampler_phase.metrics(), card, host_peak)


def _train(bench: Workbench, samplers: Samplers, steps: int, card: Card | None) -> list[dict[str, Any]]:
    recipe = bench.recipe
    samplers.pause()
    learner = _random_learner(bench)
    learner.pause()
    samplers.update(learner.policy, version=0)
    rollouts, results = Rollouts(recipe, stand_ins.TASK, samplers), []
    for step in range(1, steps + 1):
        logger.info(f"Step {step} of {steps}")
        results.append(take_step(step, rollouts, learner, Phases(bench.world, card))[1])
    return results


def _random_learner(bench: Workbench) -> Learner:
    trainer = bench.rl_trainer(weights=None, passes=stand_ins.OneOfManyPasses)
    _spread_routing(trainer.model)
    trainer.optimizer.reload_model_params()
    reference = bench.frozen_model("trainer", weights=None) if bench.recipe.algorithm.kl else None
    return Learner(bench.recipe, trainer, reference)


def _as_a_sampler_rank(bench: Workbench, phase: Phases) -> list[Group]:
    recipe, sampler = bench.recipe, bench.sampler()
    with sampler.updating(version=0) as model:
        policy = model.blueprint.policy
        arriving = ((name, empty_parts(choice, policy, model.blueprint)) for name, choice in policy.choices.items())
        load_weights(model, ((name, list(map(fill_at_random, parts))) for name, parts in arriving))
        _spread_routing(model)
    rollout, problems = recipe.rollout, stand_ins.TASK.train[: recipe.prompts_per_sampler]
    assignments = [
        Assignment(n, problem, rollout.samples, rollout.temperature, 0) for n, problem in enumerate(problems)
    ]
    logger.info("A sampler rank's rollout")
    with phase("rollout"):
        groups = stand_ins.play(stand_ins.player(recipe, sampler), assignments)
    _prefill_the_longest(sampler, phase)
    return groups


def _prefill_the_longest(sampler: Sampler, phase: Phases) -> None:
    """The sampler's largest pass, as when an evaluation's preempted sequences return."""
    length, vocabulary = sampler.limits.max_length - 1, sampler.model.blueprint.architecture.vocabulary
    prompts = torch.randint(vocabulary, (max(PREFILL_TOKENS // length, 1), length)).tolist()
    with phase("longest_prefill"):
        sampler.generate(Request(prompt, seeds=[0], max_tokens=1) for prompt in prompts)


def _spread_routing(model: LanguageModel) -> None:
    """With small embeddings, random layers give all tokens nearly the same state, and so the same few experts."""
    model.embedding.word_embeddings.weight.data.normal_()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
