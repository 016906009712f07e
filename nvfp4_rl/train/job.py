"""One rank's part of a job: pretraining if asked for, then RL or sampling for it."""

import gc
import hashlib
import json
import logging
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist
import yaml

from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.config.run_folder import Saved, exclusive, resumable
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.parallel import Rendezvous, start_world
from nvfp4_rl.precision.policy import frozen_weights
from nvfp4_rl.precision.table import modules
from nvfp4_rl.report.run_log import RunLog, write_whole
from nvfp4_rl.report.trackers import tracking
from nvfp4_rl.tasks.task import Task, load_task
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.loop import Loop
from nvfp4_rl.train.overlap import Bridge, RemoteSamplers, serve
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.pretrain import pretrained
from nvfp4_rl.train.rollouts import Rollouts
from nvfp4_rl.train.samplers import ColocatedSamplers, Samplers
from nvfp4_rl.train.self_check import check_gradients, check_run
from nvfp4_rl.train.stopping import Stopped, StopSignal
from nvfp4_rl.train.trainer import Trainer
from nvfp4_rl.train.workbench import Workbench

logger = logging.getLogger(__name__)


def train(recipe: Recipe, device_type: str) -> bool:
    """Return whether the run reached its end, rather than being stopped by a signal."""
    ranks, stop, trainers = Rendezvous.of_job(), StopSignal(), recipe.trainer_ranks
    stop.listen()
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
        frozen = frozenset(frozen_weights(recipe, bench.architecture))
        if recipe.sampler_ranks:
            bridge = Bridge(to_samplers, world.device) if world.rank == 0 else None
            samplers: Samplers = RemoteSamplers(world, bridge, bench.blueprint("rollout").policy, frozen, stop)
        else:
            samplers = ColocatedSamplers(world, bench.player(), frozen, stop)
        try:
            _run_stages(bench, samplers, frozen)
        except Stopped:
            logger.warning("Stopped. All completed steps are saved: run the same command to go on.")
            return False
        finally:
            samplers.close()
        return True


def _run_stages(bench: Workbench, samplers: Samplers, frozen: frozenset[str]) -> None:
    saved, task = resumable(bench.recipe), load_task(bench.recipe, bench.chat)
    if bench.world.rank == 0:
        _record_settings(bench)
    samplers.pause()
    start = None
    if not saved or bench.recipe.algorithm.kl:
        start = pretrained(bench) if bench.recipe.pretrain.steps else bench.source
        gc.collect()  # the pretraining stage's model and optimizer
    _reinforce(bench, task, samplers, start, saved, frozen)


def _reinforce(
    bench: Workbench, task: Task, samplers: Samplers, start: Path | None, saved: Saved | None, frozen: frozenset[str]
) -> None:
    recipe, world, folder = bench.recipe, bench.world, Path(bench.recipe.output_dir)
    model = bench.model(
        "trainer", saved.folder / "weights" if saved else start, value_head=recipe.algorithm.name == "ppo"
    )
    for weight, module in model.holders():
        module.weight.requires_grad_(weight.name not in frozen)
    passes = Passes(world, recipe.trainer.micro_batch_tokens, recipe.rollout.temperature)
    trainer = Trainer(model, passes, recipe.optimizer, bench.megatron, recipe.algorithm.value.lr)
    _describe(bench, trainer, task, frozen)

    if recipe.self_check:
        check_gradients(trainer)
        at_start = _fingerprint(model, bench)

    # The reference is always read from where RL began, never from the checkpoint.
    reference = bench.frozen_model("trainer", start) if recipe.algorithm.kl else None
    inputs = {"data.path": task.fingerprint} | ({"model.path": _fingerprint(reference, bench)} if reference else {})
    every, last = (
        (0, None) if recipe.self_check else (recipe.checkpoint.every, recipe.steps)
    )  # a check is never resumed
    checkpoints = Checkpoints(folder / "checkpoints", recipe, trainer, bench.chat, every, last, **inputs)
    if saved:
        checkpoints.restore(saved)
    rollouts = Rollouts(recipe, task, samplers, saved.state["rollouts"] if saved else None)
    with tracking(recipe, "rl", checkpoints.step, world.rank == 0) as track, checkpoints.saving_on_stop():
        log = RunLog(folder, checkpoints.step, recipe.steps, world.rank == 0, track)
        dist.barrier()
        Loop(recipe, model, rollouts, Learner(recipe, trainer, reference), checkpoints, log, bench.chat).run()
    if recipe.self_check:
        weights_changed = _fingerprint(model, bench) != at_start
        if world.rank == 0:
            check_run(folder, weights_changed)
    (first, before), (last, after) = min(log.accuracies.items()), max(log.accuracies.items())
    then = f"at step {first}" if first else "before RL"
    logger.info(f"Held-out accuracy: {before:.3f} {then}, {after:.3f} after {last} steps. See {folder}")


def _record_settings(bench: Workbench) -> None:
    recipe, folder = bench.recipe, Path(bench.recipe.output_dir)
    sides = {"trainer": "trainer"} | ({"sampler": "rollout"} if recipe.rollout.precision else {})
    tables = {side: modules(bench.blueprint(stage).policy) for side, stage in sides.items()}
    write_whole(folder / "precision.json", json.dumps(tables))
    write_whole(folder / "recipe.yaml", yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False))


def _fingerprint(model: LanguageModel, bench: Workbench) -> str:
    """From a few values of each dense matrix, so that it is quick and the same under any layout."""
    probes = [(w.name, module.weight.flatten()[:64].tolist()) for w, module in model.holders() if w.kind == "dense"]
    return hashlib.sha256(repr(sorted(dict(bench.world.gather(probes)).items())).encode()).hexdigest()


def _describe(bench: Workbench, trainer: Trainer, task: Task, frozen: frozenset[str]) -> None:
    choices = trainer.model.blueprint.policy.choices.values()
    total = sum(choice.weight.size for choice in choices)
    shares = {
        name: sum(c.weight.size for c in choices if c.format == name) / total for name in ("nvfp4", "fp8", "bf16")
    }
    trained = sum(choice.weight.size for choice in choices if choice.weight.name not in frozen) / total
    formats = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share)
    logger.info(f"Model: {total:,} parameters, {formats}; {trained:.0%} trained with {trainer.optimizer_name}")
    logger.info(
        f"{bench.recipe.algorithm.name.upper()} on {len(task.train):,} problems, {len(task.held_out):,} held out; "
        f"{bench.recipe.launch.world_size} x {bench.world.device.type}"
    )
