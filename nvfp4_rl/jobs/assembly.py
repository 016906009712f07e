"""Building one rank's parts from a recipe. Each part is handed only its own settings."""

from pathlib import Path
from typing import Any

from nvfp4_rl.backends.probes import Probes
from nvfp4_rl.backends.start_check import check_kernels
from nvfp4_rl.checkpoint.loading import load_or_initialize
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat, with_system_prompt
from nvfp4_rl.data.sets import habits_of, scorings_of
from nvfp4_rl.data.task import Task
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.requests import Narrowing
from nvfp4_rl.engine.sampler import Limits, Sampler
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.errors import blaming
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.planning import precision_plans
from nvfp4_rl.model.adaptable import trained_parameters
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.rollout.buffer import BufferState, GroupBuffer
from nvfp4_rl.rollout.dealing import Dealer
from nvfp4_rl.rollout.episodes import Assignment
from nvfp4_rl.rollout.placement import Samplers
from nvfp4_rl.rollout.runner import EpisodeRunner, Rules
from nvfp4_rl.train.checkpoints import Retention
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.megatron_settings import megatron_settings
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.trainer import Trainer


def build_blueprint(recipe: Recipe, spec: ModelSpec, plan: PrecisionPlan, world: World, **options: Any) -> Blueprint:
    """Every model of a job starts here, so none runs on kernels that are neither measured nor checked."""
    blueprint = Blueprint(spec, plan, world.device, kernels=recipe.launch.kernels, **options)
    if blueprint.backend.needs_start_check:
        with blaming("launch.kernels"):
            check_kernels(blueprint.backend, Probes(spec, plan, world.device).of_everything())
    return blueprint


def build_model(
    recipe: Recipe, blueprint: Blueprint, world: World, weights: Path | None, kind: type[LanguageModel] = LanguageModel
) -> LanguageModel:
    """Return this rank's part, with the weights in a folder or with random ones."""
    model = kind(blueprint, world.pg_collection, megatron_settings(recipe.megatron).transformer)
    load_or_initialize(model, weights, recipe.seed, world)
    model.initialize_adapters(recipe.seed)
    return model


def freeze(model: LanguageModel) -> LanguageModel:
    model.requires_grad_(False)
    model.refresh()
    return model


def build_trainer(
    recipe: Recipe, spec: ModelSpec, world: World, weights: Path | None, passes: type[Passes] = Passes
) -> Trainer:
    """RL's."""
    policy = _trainers_model(recipe, spec, world, weights, value_head=recipe.algorithm.name == "ppo")
    frozen = precision_plans(recipe, spec).frozen
    for weight, module in policy.named_weights():
        for parameter in trained_parameters(module):
            parameter.requires_grad_(weight.name not in frozen)
    return Trainer(
        policy,
        passes(world, recipe.trainer.micro_batch_tokens, recipe.rollout.temperature),
        recipe.optimizer,
        megatron_settings(recipe.megatron),
        value_lr=recipe.algorithm.value.lr,
    )


def build_reference(recipe: Recipe, trainer: Trainer, weights: Path | None) -> LanguageModel | None:
    if not recipe.algorithm.kl:
        return None
    if recipe.lora.rank:  # the learner takes its adapters off
        return trainer.model
    spec = trainer.model.blueprint.spec
    return freeze(_trainers_model(recipe, spec, trainer.passes.world, weights, value_head=False))


def build_learner(recipe: Recipe, trainer: Trainer, reference: LanguageModel | None) -> Learner:
    return Learner(trainer, reference, recipe.algorithm, recipe.rollout, seed=recipe.seed, steps=recipe.steps)


def build_sampler(recipe: Recipe, spec: ModelSpec, plan: PrecisionPlan, world: World) -> Sampler:
    rollout = recipe.rollout
    return Sampler(
        build_blueprint(recipe, spec, plan, world, exact=rollout.exact),
        world.team(rollout.expert_parallel),
        Limits(rollout.max_batch, recipe.longest_sampled_sequence, recipe.cache_tokens),
        record_routes=rollout.replay_routing and not rollout.exact,
        releasable=rollout.release_memory,
        borrows_weights=recipe.sampler_borrows_weights,
    )


def build_runner(recipe: Recipe, sampler: Sampler, chat: Chat, evaluation: Rules | None = None) -> EpisodeRunner:
    data = recipe.data
    settings = recipe.eval
    narrowing = Narrowing(settings.top_k, settings.top_p) if settings.top_k or settings.top_p else None
    rules = {
        False: Rules(recipe.rollout.max_tokens, recipe.longest_sequence),
        True: evaluation
        or Rules(settings.max_tokens or recipe.rollout.max_tokens, recipe.longest_eval_sequence, narrowing),
    }
    workers = Workers(scorings_of(data, settings.environment_kwargs), data.concurrency, data.timeout)
    return EpisodeRunner(sampler, chat, workers, rules, recipe.steps, skip_failures=data.on_error == "skip")


def build_dealer(recipe: Recipe, chat: Chat, samplers: int) -> Dealer:
    habits = habits_of(recipe.data, recipe.eval.environment_kwargs)

    def together(assignment: Assignment) -> int:
        origin = assignment.origin
        if habits[origin.scoring].batched:
            return assignment.samples
        prompt = with_system_prompt(assignment.problem.prompt, origin.system_prompt)
        tokens = len(chat.opening(prompt, assignment.problem.tools, assignment.problem.template_kwargs))
        return sharing_a_prompt(recipe, assignment.samples, tokens)

    return Dealer(samplers, together)


def sharing_a_prompt(recipe: Recipe, samples: int, prompt_tokens: int) -> int:
    """The cache has room for one longest prompt for each group. Shorter ones fit that many times."""
    return -(-prompt_tokens * samples // recipe.data.max_prompt_tokens)


def build_buffer(recipe: Recipe, task: Task, samplers: Samplers, state: BufferState | None = None) -> GroupBuffer:
    return GroupBuffer(
        samplers, task, recipe.rollout, recipe.algorithm, recipe.seed, recipe.data.max_failed_share, state
    )


def retention(recipe: Recipe, every: int, last: int | None = None) -> Retention:
    launch = recipe.launch
    seconds_to_save = launch.slurm.save_seconds if launch.executor == "slurm" else None
    return Retention(every, last, recipe.checkpoint.keep, seconds_to_save, recipe.checkpoint.keep_best)


def _trainers_model(
    recipe: Recipe, spec: ModelSpec, world: World, weights: Path | None, value_head: bool
) -> LanguageModel:
    plans = precision_plans(recipe, spec)
    blueprint = build_blueprint(
        recipe,
        spec,
        plans.trainer,
        world,
        exact=recipe.rollout.exact,
        recompute=recipe.trainer.recompute,
        value_head=value_head,
        adapters=plans.adapters,
    )
    if recipe.trainer.spec == "transformer_engine":
        from nvfp4_rl.integrations.te_model import TELanguageModel  # the package is optional

        return build_model(recipe, blueprint, world, weights, TELanguageModel)
    return build_model(recipe, blueprint, world, weights)
