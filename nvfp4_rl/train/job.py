"""One rank's part of a job: pretraining if asked for, then RL or sampling for it."""

import gc
import logging
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

from nvfp4_rl.config.migrations import REFERENCE_PROBE
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.config.resuming import has_changed, resumable
from nvfp4_rl.config.run_folder import exclusive
from nvfp4_rl.config.saved import Saved
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.parallel import Rendezvous, start_world
from nvfp4_rl.report.run_log import RunLog
from nvfp4_rl.report.trackers import tracking
from nvfp4_rl.tasks.task import Task, load_task
from nvfp4_rl.train.checkpoints import Checkpoints, Schedule
from nvfp4_rl.train.fingerprints import dense_probe, fingerprint
from nvfp4_rl.train.inputs import check_unchanged, fingerprints
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.loop import Loop
from nvfp4_rl.train.overlap import Bridge, RemoteSamplers, serve
from nvfp4_rl.train.phases import explaining_full_memory
from nvfp4_rl.train.pretrain import pretrained
from nvfp4_rl.train.records import record_settings
from nvfp4_rl.train.rollouts import Rollouts
from nvfp4_rl.train.samplers import ColocatedSamplers, Samplers
from nvfp4_rl.train.self_check import self_check
from nvfp4_rl.train.stopping import Stopped, StopSignal
from nvfp4_rl.train.trainer import Trainer
from nvfp4_rl.train.workbench import Workbench

_REFERENCE = "the KL reference"

logger = logging.getLogger(__name__)


def train(recipe: Recipe, device_type: str) -> bool:
    """Return whether the run reached its end, rather than being stopped by a signal."""
    stop = StopSignal()
    stop.listen()
    with explaining_full_memory():
        return _take_part(recipe, device_type, stop)


def _take_part(recipe: Recipe, device_type: str, stop: StopSignal) -> bool:
    ranks, trainers = Rendezvous.of_job(recipe.launch.timeout), recipe.trainer_ranks
    to_samplers = ranks.part("bridge", max(ranks.rank - trainers + 1, 0), recipe.sampler_ranks + 1)
    if ranks.rank >= trainers:
        with start_world(Rendezvous.alone(), Parallel(), device_type) as world:
            serve(Workbench(recipe, world, stop).player(), Bridge(to_samplers, world.device))
        return True

    with (
        exclusive(recipe) if ranks.rank == 0 else nullcontext(),
        start_world(ranks.part("trainer", ranks.rank, trainers), recipe.parallel, device_type) as world,
    ):
        bench = Workbench(recipe, world, stop)
        if recipe.sampler_ranks:
            bridge = Bridge(to_samplers, world.device) if world.rank == 0 else None
            samplers: Samplers = RemoteSamplers(world, bridge, bench.blueprint("rollout").policy, bench.frozen, stop)
        else:
            samplers = ColocatedSamplers(world, bench.player(), bench.frozen, stop)
        try:
            _run_stages(bench, samplers)
        except Stopped as stopped:
            logger.warning("Stopped. All completed steps are saved: run the same command to go on.")
            if stopped.failure:
                raise stopped.failure from None
            return False
        finally:
            samplers.close()
        return True


def _run_stages(bench: Workbench, samplers: Samplers) -> None:
    recipe = bench.recipe
    saved, task = resumable(recipe), load_task(recipe, bench.chat)
    if saved:
        check_unchanged(saved, recipe, bench.architecture, task, bench.chat)
    samplers.pause()
    start = None
    if not saved or recipe.algorithm.kl:
        start = pretrained(bench) if recipe.pretrain.steps else bench.source
        gc.collect()  # the pretraining stage's model and optimizer
    _reinforce(bench, task, samplers, start, saved)


def _reinforce(bench: Workbench, task: Task, samplers: Samplers, start: Path | None, saved: Saved | None) -> None:
    recipe, world, folder = bench.recipe, bench.world, Path(bench.recipe.output_dir)
    trainer = bench.rl_trainer(saved.weights if saved else start)
    _describe(bench, trainer, task)
    inputs = fingerprints(task, bench.chat) | _announced_inputs(bench, task, saved)

    # The reference is always read from where RL began, never from the checkpoint.
    reference = bench.frozen_model("trainer", start) if recipe.algorithm.kl else None
    if reference:
        inputs[_REFERENCE] = _checked_fingerprint(bench, reference, saved)

    if recipe.self_check:  # it is never resumed
        parent, schedule = folder / "self_check_checkpoints", Schedule(every=0)
    else:
        parent, schedule = folder / "checkpoints", Schedule(recipe.checkpoint.every, last=recipe.steps)
    checkpoints = Checkpoints(parent, recipe, trainer, bench.chat, schedule, inputs)
    if saved:
        checkpoints.restore(saved)
    record_settings(bench)
    rollouts = Rollouts(recipe, task, samplers, saved.state["rollouts"] if saved else None)
    with (
        self_check(bench, trainer, samplers, checkpoints) if recipe.self_check else nullcontext(),
        tracking(recipe, "rl", checkpoints.step, world.rank == 0) as track,
        checkpoints.saving_on_stop(),
    ):
        log = RunLog(folder, checkpoints.step, recipe.steps, world.rank == 0, track, recipe.rollout.exact)
        dist.barrier()
        Loop(recipe, rollouts, Learner(recipe, trainer, reference), checkpoints, log, bench.chat).run()
    (first, before), (last, after) = min(log.accuracies.items()), max(log.accuracies.items())
    then = f"at step {first}" if first else "before RL"
    logger.info(f"Held-out accuracy: {before:.3f} {then}, {after:.3f} after {last} steps. See {folder}")


def _announced_inputs(bench: Workbench, task: Task, saved: Saved | None) -> dict[str, str]:
    """Return the fingerprints of inputs that may change during a run, and say which ones have."""
    inputs = {"held-out problems": task.held_out_fingerprint, "end tokens": str(sorted(bench.chat.stop_tokens))}
    for name, now in inputs.items():
        if saved and has_changed(saved, name, now):
            logger.warning(
                f"The {name} have changed: evaluations after step {saved.step} do not compare with earlier ones."
            )
    return inputs


def _checked_fingerprint(bench: Workbench, reference: LanguageModel, saved: Saved | None) -> str:
    whole = fingerprint(reference, bench.world)
    for name, now in {_REFERENCE: whole, REFERENCE_PROBE: dense_probe(reference, bench.world)}.items():
        if saved and has_changed(saved, name, now):
            problem = f"its weights, the KL reference, have changed since {saved.folder} was saved."
            raise bench.recipe.error("model.path", f"{problem} Put them back, or set another output_dir.")
    return whole


def _describe(bench: Workbench, trainer: Trainer, task: Task) -> None:
    choices = trainer.model.blueprint.policy.choices.values()
    total = sum(choice.weight.size for choice in choices)
    shares = {
        name: sum(c.weight.size for c in choices if c.format == name) / total for name in ("nvfp4", "fp8", "bf16")
    }
    trained = sum(choice.weight.size for choice in choices if choice.weight.name not in bench.frozen) / total
    formats = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share)
    logger.info(f"Model: {total:,} parameters, {formats}; {trained:.0%} trained with {trainer.optimizer_name}")
    logger.info(
        f"{bench.recipe.algorithm.name.upper()} on {len(task.train):,} problems, {len(task.held_out):,} held out; "
        f"{bench.recipe.launch.world_size} x {bench.world.device.type}"
    )
