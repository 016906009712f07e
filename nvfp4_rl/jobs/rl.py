"""One rank's part of a training job: pretraining if asked for, then RL or sampling for it."""

import gc
import logging
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import torch.distributed as dist

from nvfp4_rl.checkpoint.files import verify
from nvfp4_rl.checkpoint.fingerprints import REFERENCE, reference_fingerprints
from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.data.task import Task
from nvfp4_rl.distributed.stopping import Stopped, StopSignal
from nvfp4_rl.distributed.transport import Bridge
from nvfp4_rl.distributed.world import Rendezvous, World, start_world
from nvfp4_rl.errors import SettingError
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import Assembly, build_buffer, build_evaluation, build_load_balancer, retention
from nvfp4_rl.jobs.calibration import settle_input_profiles
from nvfp4_rl.jobs.comparability import announce_new_conditions, changeable_inputs, conditions, own_rows
from nvfp4_rl.jobs.drafter import run_with_this_drafter
from nvfp4_rl.jobs.inputs import check_unchanged, checked_base, fingerprints, model_folder, task_of
from nvfp4_rl.jobs.mtp import keep_head
from nvfp4_rl.jobs.pretrain import pretrained
from nvfp4_rl.jobs.records import hold_folder, record_settings, track_metrics
from nvfp4_rl.jobs.resuming import announce_changes, has_changed, resumable, same_layout
from nvfp4_rl.jobs.self_check import self_check
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.report.run_log import RunLog
from nvfp4_rl.rollout.overlap import RemoteSamplers, serve
from nvfp4_rl.rollout.samplers import Samplers
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.loop import Loop
from nvfp4_rl.train.phases import explaining_full_memory
from nvfp4_rl.train.trainer import Trainer

logger = logging.getLogger(__name__)


def train(recipe: Recipe, spec: ModelSpec, device_type: str) -> bool:
    """Return whether the run reached its end, rather than being stopped by a signal."""
    stop = StopSignal()
    stop.listen()
    ranks = Rendezvous.of_job(recipe.launch.timeout)
    trainers = recipe.trainer_ranks
    # On the bridge, the trainer is rank 0 and the samplers follow. Only the first trainer rank joins it.
    bridge_ranks = ranks.part("bridge", max(ranks.rank - trainers + 1, 0), recipe.sampler_ranks + 1)
    with explaining_full_memory():
        if ranks.rank >= trainers:
            size = recipe.rollout.expert_parallel
            group, member = divmod(ranks.rank - trainers, size)
            _be_a_sampler(recipe, spec, device_type, ranks.part(f"samplers {group}", member, size), bridge_ranks)
            return True
        with (
            hold_folder(recipe) if ranks.rank == 0 else nullcontext(),
            start_world(ranks.part("trainer", ranks.rank, trainers), recipe.parallel, device_type) as world,
        ):
            return _be_a_trainer(Assembly(recipe, spec, world), bridge_ranks, stop)


def _be_a_sampler(
    recipe: Recipe, spec: ModelSpec, device_type: str, group: Rendezvous, bridge_ranks: Rendezvous
) -> None:
    with start_world(group, Parallel(expert=group.size), device_type) as world:
        job = Assembly(recipe, spec, world)
        serve(job.episode_runner(job.sampler()), Bridge(bridge_ranks, world.device))


def _be_a_trainer(job: Assembly, bridge_ranks: Rendezvous, stop: StopSignal) -> bool:
    recipe = job.recipe
    samplers = _remote_samplers(job, bridge_ranks, stop) if recipe.sampler_ranks else job.colocated_samplers(stop=stop)
    try:
        saved = resumable(recipe)
        task = task_of(recipe, job.chat, saved)
        if saved:
            check_unchanged(saved, recipe, job.spec, task, job.chat)
        samplers.pause()
        start = None
        if not saved or recipe.keeps_reading_its_start:
            start = pretrained(job, stop) if recipe.pretrain.steps else model_folder(recipe)
            gc.collect()  # the pretraining stage's model and optimizer
        policy = job.policy(saved.weights if saved and not job.plans.adapters else start, samplers)
        _describe(recipe, policy.trainer, task, job.plans.frozen)
        _reinforce(job, job.learner(policy, start), samplers, task, saved)
    except Stopped as stopped:
        logger.warning("Stopped. All completed steps are saved: run the same command to go on.")
        if stopped.failure:
            raise stopped.failure from None
        return False
    finally:
        samplers.close()
    return True


def _remote_samplers(job: Assembly, bridge_ranks: Rendezvous, stop: StopSignal) -> RemoteSamplers:
    recipe, world, plans = job.recipe, job.world, job.plans
    balancer = build_load_balancer(recipe, job.chat, recipe.sampler_ranks)
    bridge = Bridge(bridge_ranks, world.device) if world.rank == 0 else None
    return RemoteSamplers(world, bridge, balancer, plans.sampler, plans.frozen, recipe.rollout.expert_parallel, stop)


def _reinforce(job: Assembly, learner: Learner, samplers: Samplers, task: Task, saved: Saved | None) -> None:
    recipe = job.recipe
    policy = learner.policy
    writer = job.world.rank == 0
    checkpoints = _checkpoints(job, learner, task, saved)
    is_measured_as_before = saved and not announce_new_conditions(saved, recipe, task, job.chat)
    if writer:
        record_settings(recipe, job.spec)
        policy.mtp_head = None if recipe.lora.rank else keep_head(recipe, job.spec)
    policy.release_gradients()
    settle_input_profiles(recipe, policy.model, job.world, samplers, task, saved)
    if learner.reference and learner.reference is not policy.model:
        learner.reference.use_input_profiles(policy.model.input_profiles)

    buffer = build_buffer(recipe, task, policy, saved.state["rollouts"] if saved else None)
    evaluation = build_evaluation(recipe, task.held_out, recipe.eval.temperature)
    with (
        self_check(recipe, policy.trainer, samplers, checkpoints) if recipe.self_check else nullcontext(),
        track_metrics(recipe, "rl", checkpoints.step, writer) as track,
        checkpoints.saving_on_stop(),
    ):
        folder, exact, now = Path(recipe.output_dir), recipe.rollout.exact, conditions(recipe, task, job.chat)
        log = RunLog(folder, checkpoints.step, recipe.steps, writer, track, exact, now)
        if is_measured_as_before:
            log.adopt_evaluations()
        kl_every = recipe.logging.quantization_kl_every
        dist.barrier()
        Loop(recipe.steps, policy, buffer, learner, checkpoints, log, evaluation, recipe.eval, kl_every).run()
    log.conclude()
    figure = recipe.checkpoint.keep_best
    if checkpoints.best.step:
        logger.info(f"The best checkpoint by {figure} is {checkpoints.folder(checkpoints.best.step)}")
    elif checkpoints.best.step == 0:
        logger.info(f"No step has a higher {figure} than the model before RL.")


def _checkpoints(job: Assembly, learner: Learner, task: Task, saved: Saved | None) -> Checkpoints:
    """Return the run's checkpoints, with the policy restored from `saved`. Refuse a changed base or reference."""
    recipe = job.recipe
    policy = learner.policy
    inputs = fingerprints(task, job.chat) | changeable_inputs(recipe, task, job.chat) | own_rows(task)
    header = {"recipe": recipe.masked(), "inputs": inputs, "beginning": asdict(task.data_state)}
    if recipe.lora.rank:
        header["base"] = checked_base(policy.model, job.world, saved)
    elif learner.reference:
        inputs[REFERENCE] = _checked_fingerprint(learner.reference, job.world, saved)
    if recipe.self_check:  # it is never resumed
        return Checkpoints(Path(recipe.output_dir, "self_check_checkpoints"), policy, retention(recipe, 0), header)
    when = retention(recipe, recipe.checkpoint.every, last=recipe.steps)
    checkpoints = Checkpoints(Path(recipe.output_dir, "checkpoints"), policy, when, header)
    if saved:
        checkpoints.restore(saved, with_optimizer=same_layout(saved, recipe))
        if policy.drafter and run_with_this_drafter(recipe) and same_layout(saved, recipe):
            verify(saved, saved.files(saved.drafter), job.world)
            policy.drafter.load_optimizer(saved.drafter)
        announce_changes(saved, recipe)
    return checkpoints


def _checked_fingerprint(reference: LanguageModel, world: World, saved: Saved | None) -> str:
    """Return the KL reference's fingerprint, and refuse another reference than that of `saved`."""
    now = reference_fingerprints(reference, world)
    if saved and any(has_changed(saved, name, each) for name, each in now.items()):
        problem = f"its weights, the KL reference, have changed since {saved.folder} was saved."
        raise SettingError("model.path", f"{problem} Put them back, or set another output_dir.")
    return now[REFERENCE]


def _describe(recipe: Recipe, trainer: Trainer, task: Task, frozen: frozenset[str]) -> None:
    choices = trainer.model.blueprint.plan.choices.values()
    total = sum(choice.weight.size for choice in choices)
    shares = {
        name: sum(c.weight.size for c in choices if c.format == name) / total for name in ("nvfp4", "fp8", "bf16")
    }
    if adapters := trainer.model.blueprint.adapters:
        trained = f"an adapter of {sum(factors.size for factors in adapters.values()):,}"
    else:
        trained = f"{sum(choice.weight.size for choice in choices if choice.weight.name not in frozen) / total:.0%}"
    formats = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share)
    logger.info(f"Model: {total:,} parameters, {formats}; {trained} trained with {trainer.optimizer_name}")
    ranks = f"{recipe.launch.world_size} x {trainer.world.device.type}"
    logger.info(f"{recipe.algorithm.name.upper()} on {task.summary}; {ranks}")
    is_greedy = not recipe.eval.temperature and all(each.samples == 1 for each in task.held_out)
    if (recipe.eval.top_k or recipe.eval.top_p) and is_greedy:
        logger.warning("eval.top_k and eval.top_p have no effect while eval.temperature is 0.")
