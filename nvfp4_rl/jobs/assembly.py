"""Building one rank's parts from a recipe. Each part is handed only its own settings."""

import os
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from nvfp4_rl.backends.gpu.limits import is_checked_on_any_chip
from nvfp4_rl.backends.probes import Probes
from nvfp4_rl.backends.start_check import check_kernels
from nvfp4_rl.checkpoint.adapters import load_adapters
from nvfp4_rl.checkpoint.files import verify
from nvfp4_rl.checkpoint.loading import load_or_initialize
from nvfp4_rl.checkpoint.speculators import StoredDrafter, drafter_files, read_drafter
from nvfp4_rl.checkpoint.stages import SFT, Stage
from nvfp4_rl.config.algorithm import TEACHER, UNQUANTIZED
from nvfp4_rl.config.paths import DRAFTER
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat, with_system_prompt
from nvfp4_rl.data.sets import scorings_of
from nvfp4_rl.data.task import HeldOutSet, Task
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import World
from nvfp4_rl.drafters.block import BlockDrafter
from nvfp4_rl.drafters.block_weights import DrafterWeights
from nvfp4_rl.drafters.interface import Drafter
from nvfp4_rl.drafters.lookup import Lookup
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.errors import blaming
from nvfp4_rl.families.block_drafter import DrafterSpec
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.checks import inspect_rewards
from nvfp4_rl.jobs.drafter import drafter_folder, drafter_spec, run_with_this_drafter
from nvfp4_rl.jobs.hooks import load_hooks, try_loss
from nvfp4_rl.jobs.inputs import load_chat, teacher_folder
from nvfp4_rl.jobs.mtp import head_folder, mtp_drafter
from nvfp4_rl.jobs.planning import Plans, cache_tokens, precision_plans, sampler_limits
from nvfp4_rl.jobs.teacher import TeacherModel, teacher_model
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import trained_parameters
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.rollout.buffer import BufferState, GroupBuffer, GroupSource
from nvfp4_rl.rollout.episodes import Assignment
from nvfp4_rl.rollout.evaluation import Evaluation
from nvfp4_rl.rollout.runner import EpisodeRunner
from nvfp4_rl.rollout.samplers import ColocatedSamplers, LoadBalancer, Samplers
from nvfp4_rl.train.checkpoints import Retention
from nvfp4_rl.train.drafter import DrafterTrainer
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.megatron_settings import megatron_settings
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.teacher import Teacher
from nvfp4_rl.train.trainer import Trainer


@dataclass(frozen=True)
class Assembly:
    """A recipe and its model on one rank, from which the parts are built."""

    recipe: Recipe
    spec: ModelSpec
    world: World

    @cached_property
    def plans(self) -> Plans:
        return precision_plans(self.recipe, self.spec)

    @cached_property
    def chat(self) -> Chat:
        return load_chat(self.recipe, self.spec)

    @cached_property
    def mtp_folder(self) -> Path | None:
        return head_folder(self.recipe, self.spec)

    @cached_property
    def teacher_folder(self) -> Path | None:
        return teacher_folder(self.recipe, self.spec, self.chat)

    @cached_property
    def drafter(self) -> DrafterSpec | None:
        return drafter_spec(self.recipe, self.spec)

    def stored_drafter(self, spec: DrafterSpec) -> StoredDrafter:
        """Return the block drafter that the job begins with, on the host."""
        if saved := run_with_this_drafter(self.recipe):
            verify(saved, drafter_files(saved), self.world)
        with blaming(DRAFTER):
            if folder := drafter_folder(self.recipe):
                return read_drafter(folder, spec)
        return StoredDrafter(DrafterWeights.random(spec, self.recipe.seed), {})

    def fixed_drafter(self) -> Callable[[], DrafterWeights] | None:
        """Return `Samplers.drafter_weights` for a job that does not train."""
        spec = self.drafter
        return None if spec is None else lambda: self.stored_drafter(spec).weights

    def blueprint(self, plan: PrecisionPlan, spec: ModelSpec | None = None, **options: Any) -> Blueprint:
        """Describe a model. Every one starts here, so none runs on kernels that are neither measured nor checked."""
        spec, device = spec or self.spec, self.world.device
        blueprint = Blueprint(spec, plan, device, kernels=self.recipe.launch.kernels, **options)
        if blueprint.backend.needs_start_check or (
            device.type == "cuda" and is_checked_on_any_chip(spec, plan.precision)
        ):
            with blaming("launch.kernels"):
                check_kernels(blueprint.backend, Probes(spec, plan, device).of_everything())
        return blueprint

    def model(
        self, blueprint: Blueprint, weights: Path | None, kind: type[LanguageModel] = LanguageModel
    ) -> LanguageModel:
        """Return this rank's part, with the weights in a folder or with random ones."""
        model = kind(blueprint, self.world.pg_collection, megatron_settings(self.recipe.megatron).transformer)
        load_or_initialize(model, weights, self.recipe.seed, self.world)
        model.initialize_adapters(self.recipe.seed)
        return model

    def policy(
        self,
        weights: Path | None,
        samplers: Samplers,
        micro_batches: type[MicroBatchRunner] = MicroBatchRunner,
        adapter: Path | None = None,
    ) -> Policy:
        """Return the one that RL trains. It begins with SFT's `adapter`, if there is one."""
        recipe = self.recipe
        model = self._trainers_model(weights, value_head=recipe.algorithm.name == "ppo")
        self._freeze_some(model)
        if adapter:
            load_adapters(model, adapter, self.world)
            for _, each in model.named_adapters():
                each.keep_as_start()
        drafter = None
        if spec := self.drafter:
            start = self.stored_drafter(spec)
            drafter = DrafterTrainer(spec, start, model, self.world, recipe.rollout.speculation, recipe.seed)
        trainer = Trainer(
            model,
            micro_batches(self.world, recipe.trainer.micro_batch_tokens, recipe.rollout.temperature, drafter=drafter),
            recipe.optimizer,
            megatron_settings(recipe.megatron),
            value_lr=recipe.algorithm.value.lr,
        )
        return Policy(trainer, self.chat, samplers, recipe.rollout.release_memory and not recipe.sampler_ranks)

    def supervised_policy(self, stage: Stage, weights: Path | None) -> Policy:
        """Pretraining trains all weights, and SFT those that RL does."""
        recipe, settings = self.recipe, self.recipe.stages[stage.key]
        adapters = self.plans.adapters if stage is SFT else {}
        plan = self.plans.stages[stage.key]
        model = self.model(self.blueprint(plan, exact=False, adapters=adapters, **self._recomputation), weights)
        if stage is SFT:
            self._freeze_some(model)
        runner = MicroBatchRunner(self.world, recipe.trainer.micro_batch_tokens, balance_loss=settings.balance_loss)
        return Policy(Trainer(model, runner, settings.optimizer, megatron_settings(recipe.megatron)), self.chat)

    def learner(self, policy: Policy, start: Path | None) -> Learner:
        """Return the learner. A KL reference and the teacher `unquantized` have the weights in `start`."""
        recipe, algorithm = self.recipe, self.recipe.algorithm.settled(self.recipe.precision)
        hooks = load_hooks(algorithm)
        try_loss(hooks, algorithm, self.world.device)
        reference = teacher = None
        if own_model := teacher_model(recipe, self.spec):
            weights = start if algorithm.teacher.path == UNQUANTIZED else self.teacher_folder
            teacher = Teacher(policy, self._teachers_model(own_model, weights))
        elif algorithm.teacher.path:
            teacher = Teacher(policy, policy.model)
        if algorithm.kl:  # an adapter's is the policy itself, as it began
            reference = policy.model if recipe.lora.rank else freeze(self._trainers_model(start, value_head=False))
        return Learner(policy, reference, algorithm, recipe.rollout, recipe.seed, recipe.steps, hooks, teacher)

    def sampler(self, plan: PrecisionPlan | None = None) -> Sampler:
        recipe = self.recipe
        rollout = recipe.rollout
        return Sampler(
            self.blueprint(plan or self.plans.sampler, exact=rollout.exact),
            self.world.sampler_groups(rollout.expert_parallel),
            sampler_limits(recipe),
            record_routes=rollout.replay_routing and not rollout.exact,
            releasable=rollout.release_memory,
            keeps_cache=rollout.keep_cache,
            borrows_weights=recipe.sampler_borrows_weights,
            drafter=self._drafter_builder(),
        )

    def episode_runner(self, sampler: Sampler, training: Rules | None = None) -> EpisodeRunner:
        recipe = self.recipe
        data = recipe.data
        rollout, settings, endpoint = recipe.rollout, recipe.eval, recipe.endpoint
        as_configured = Rules(
            rollout.max_tokens, recipe.longest_sequence, rollout.top_k, rollout.top_p, records_sets=True
        )
        max_tokens = settings.max_tokens or rollout.max_tokens
        port = endpoint.port and endpoint.port + int(os.environ.get("LOCAL_RANK", 0))
        return EpisodeRunner(
            sampler,
            self.chat,
            Workers(scorings_of(data, settings.environment_kwargs), data.concurrency, data.timeout, data.calls_at_once),
            training or as_configured,
            Rules(max_tokens, recipe.longest_eval_sequence, settings.top_k, settings.top_p),
            recipe.steps,
            skip_failures=data.on_error == "skip" or recipe.is_for_own_loop,
            endpoint=endpoint.model_copy(update={"port": port}),
        )

    def colocated_samplers(
        self,
        sampler: Sampler | None = None,
        training: Rules | None = None,
        stop: StopSignal | None = None,
        carries_over: bool = False,
    ) -> ColocatedSamplers:
        """Return a sampler on every rank. Without `stop`, no signal is minded."""
        runner = self.episode_runner(sampler or self.sampler(), training)
        balancer = build_load_balancer(self.recipe, self.chat, self.world.size)
        samplers = ColocatedSamplers(
            self.world, runner, balancer, self.plans.frozen, stop or StopSignal(), carries_over
        )
        samplers.drafter_weights = self.fixed_drafter()  # until a policy that trains it takes over
        return samplers

    @property
    def _recomputation(self) -> dict[str, Any]:
        return {"recompute": self.recipe.trainer.recompute, "offloads_inputs": self.recipe.trainer.offload_activations}

    def _drafter_builder(self) -> Callable[[LanguageModel], Drafter] | None:
        match self.recipe.rollout.speculation.method:
            case "lookup":
                return lambda model: Lookup(cache_tokens(self.recipe), model.blueprint.device)
            case "mtp":
                return lambda model: mtp_drafter(self.recipe, self.mtp_folder, model)
            case "drafter" if self.drafter:
                return partial(BlockDrafter, self.drafter)
        return None

    def _freeze_some(self, model: LanguageModel) -> None:
        for weight, module in model.named_weights():
            for parameter in trained_parameters(module):
                parameter.requires_grad_(weight.name not in self.plans.frozen)

    def _teachers_model(self, teacher: TeacherModel, weights: Path | None) -> LanguageModel:
        blueprint = self.blueprint(teacher.plan, teacher.spec, exact=False)
        if teacher.spec is self.spec:
            return freeze(self.model(blueprint, weights))
        groups = copy(self.world.pg_collection)
        if not teacher.spec.moe:  # it has no experts to spread
            groups.ep, groups.expt_dp = groups.tp, groups.dp
        model = LanguageModel(blueprint, groups)
        with blaming(TEACHER):
            load_or_initialize(model, weights, self.recipe.seed, self.world)
        freeze(model).keep_only_packed()
        return model

    def _trainers_model(self, weights: Path | None, value_head: bool) -> LanguageModel:
        recipe = self.recipe
        blueprint = self.blueprint(
            self.plans.trainer,
            exact=recipe.rollout.exact,
            value_head=value_head,
            adapters=self.plans.adapters,
            **self._recomputation,
        )
        if recipe.trainer.spec == "transformer_engine":
            from nvfp4_rl.integrations.te_model import TELanguageModel  # the package is optional

            return self.model(blueprint, weights, TELanguageModel)
        return self.model(blueprint, weights)


def freeze(model: LanguageModel) -> LanguageModel:
    model.requires_grad_(False)
    model.refresh()
    return model


def build_load_balancer(recipe: Recipe, chat: Chat, samplers: int) -> LoadBalancer:
    signatures = inspect_rewards(recipe).signatures

    def together(assignment: Assignment) -> int:
        origin = assignment.origin
        if origin.scoring.rewards and signatures[origin.scoring].batched:
            return assignment.samples
        prompt = with_system_prompt(assignment.problem.prompt, origin.system_prompt)
        tokens = len(chat.opening(prompt, assignment.problem.tools, assignment.problem.template_kwargs))
        return sharing_a_prompt(recipe, assignment.samples, tokens)

    return LoadBalancer(samplers, together)


def sharing_a_prompt(recipe: Recipe, samples: int, prompt_tokens: int) -> int:
    """Return how many samples must share a copy of their prompt: the cache has room for one longest prompt a group."""
    return -(-prompt_tokens * samples // recipe.data.max_prompt_tokens)


def build_buffer(recipe: Recipe, task: Task, source: GroupSource, state: BufferState | None = None) -> GroupBuffer:
    failed_share, correct = recipe.data.max_failed_share, recipe.eval.correct
    return GroupBuffer(source, task, recipe.rollout, recipe.algorithm, recipe.seed, failed_share, state, correct)


def retention(recipe: Recipe, every: int, last: int | None = None) -> Retention:
    launch = recipe.launch
    seconds_to_save = launch.slurm.save_seconds if launch.executor == "slurm" else None
    return Retention(every, last, recipe.checkpoint.keep, seconds_to_save, recipe.checkpoint.keep_best)


def build_evaluation(recipe: Recipe, sets: Sequence[HeldOutSet], temperature: float | None) -> Evaluation:
    return Evaluation(sets, temperature, recipe.rollout.temperature, recipe.seed, recipe.data.max_failed_share)
