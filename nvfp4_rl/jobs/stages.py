"""The optional stages before RL: pretraining, and then SFT. Each ends in a checkpoint for the next to start from."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from nvfp4_rl.checkpoint.files import atomic_folder, remove
from nvfp4_rl.checkpoint.input_profiles import write_input_profiles
from nvfp4_rl.checkpoint.saved import Saved, checkpoint_folders, latest_of
from nvfp4_rl.checkpoint.stages import PRETRAINING, SFT, Stage
from nvfp4_rl.data.corpus import Corpus
from nvfp4_rl.data.task import Task
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.jobs.assembly import Assembly, retention
from nvfp4_rl.jobs.calibration import profiles_on_corpus
from nvfp4_rl.jobs.inputs import checked_base, corpus_of, model_folder
from nvfp4_rl.jobs.mtp import keep_carried
from nvfp4_rl.jobs.records import record_settings, track_metrics
from nvfp4_rl.jobs.resuming import (
    announce_changes,
    binding_keys,
    changes,
    check_layout,
    check_same_model,
    has_changed,
    same_layout,
    way_on,
)
from nvfp4_rl.jobs.taught import record_taught
from nvfp4_rl.report.run_log import Journal, Progress
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.supervised import train_on

type Weights = Callable[[], Path | None]  # asking for them may download a model, or run a stage

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """What RL begins with. Without `weights` they are random."""

    weights: Path | None = None
    adapter: Path | None = None


def run_stages(job: Assembly, task: Task, stop: StopSignal, are_past: bool = False) -> Start:
    """Run those that are not done. If they `are_past`, their results are taken without reading their data again."""
    recipe = job.recipe

    def after(stage: Stage, before: Weights) -> Path | None:
        if stage.key not in recipe.stages:
            return before()
        result = Path(recipe.output_dir, stage.result)
        if not (are_past and result.exists()):
            _complete(stage, job, task, before, stop)
            gc.collect()  # its model and optimizer
        return result

    pretrained = cache(lambda: after(PRETRAINING, lambda: model_folder(recipe)))
    finetuned = after(SFT, pretrained)
    return Start(pretrained(), finetuned) if recipe.sft.steps and recipe.lora.rank else Start(finetuned)


def _complete(stage: Stage, job: Assembly, task: Task, before: Weights, stop: StopSignal) -> None:
    recipe, spec, world = job.recipe, job.spec, job.world
    run, settings = Path(recipe.output_dir), recipe.stages[stage.key]
    corpus = corpus_of(stage, recipe, spec, job.chat, task)
    if saved := latest_of(stage, run):
        _check_goes_on(saved, stage, job, corpus)
        if saved.is_result:
            return

    has_adapter = stage is SFT and bool(recipe.lora.rank)
    policy = job.supervised_policy(stage, saved.weights if saved and not has_adapter else before())
    header = {
        "recipe": recipe.masked(),
        "inputs": {stage.data_key: corpus.fingerprint},
        "beginning": saved.state.get("beginning", {}) if saved else {},
        "withheld": corpus.withheld,
    }
    if has_adapter:
        header["base"] = checked_base(policy.model, world, saved)
    checkpoints = Checkpoints(run / stage.checkpoints, policy, retention(recipe, settings.checkpoint_every), header)
    if saved:
        checkpoints.restore(saved, with_optimizer=same_layout(saved, recipe))
        announce_changes(saved, recipe)
    if world.rank == 0:
        record_settings(recipe, spec)
        if stage is SFT:
            record_taught(run, corpus.taught)
        policy.carried = None if has_adapter else keep_carried(recipe, spec)
    _train(stage, job, policy, corpus, checkpoints, stop)

    ends_the_run = stage.key == [*recipe.stages][-1] and not (recipe.steps or recipe.is_for_own_loop)
    searched = job.plans.sampler.searched
    profiles = profiles_on_corpus(policy, corpus, searched) if ends_the_run and searched else {}
    with atomic_folder(run / stage.result, header | {"step": settings.steps}, world) as folder:
        policy.save_model(folder)
        if world.rank == 0:
            write_input_profiles(profiles, folder)
    if world.rank == 0:
        for checkpoint in checkpoint_folders(checkpoints.parent):
            remove(checkpoint)
        with suppress(OSError):  # there is none, or it holds files that are not ours
            checkpoints.parent.rmdir()
    logger.info(f"Saved the {stage.result} model in {run / stage.result}")


def _check_goes_on(saved: Saved, stage: Stage, job: Assembly, corpus: Corpus) -> None:
    """Refuse the stage's result or checkpoint if the recipe does not fit it."""
    recipe = job.recipe
    changed = [key for key in changes(saved, recipe) if key.startswith(binding_keys(saved, recipe))]
    if changed or (has_changed(saved, stage.data_key, corpus.fingerprint) and not saved.is_branch):
        culprit = changed[0] if changed else stage.data_key
        if not changed and saved.state.get("withheld", []) != list(corpus.withheld):
            culprit += " and the problems that RL holds out"
        problem = f"{saved.folder} was {stage.result} with other settings or data: see {culprit}."
        way_out = "Set another output_dir. To train it further, name it in model.path."
        raise recipe.error(stage.key, f"{problem} {way_out if saved.is_result else way_on(saved)}")
    saved.check_sizes(saved.files())
    check_same_model(saved, recipe, job.spec)
    if not saved.is_result:
        check_layout(saved, recipe)


def _train(
    stage: Stage, job: Assembly, policy: Policy, corpus: Corpus, checkpoints: Checkpoints, stop: StopSignal
) -> None:
    recipe, settings, writer = job.recipe, job.recipe.stages[stage.key], job.world.rank == 0
    journal = Journal(Path(recipe.output_dir, f"{stage.key}.jsonl"), checkpoints.step, writer)
    progress = Progress(stage.key, checkpoints.step, settings.steps)
    with track_metrics(recipe, stage.key, checkpoints.step, writer) as track, checkpoints.saving_on_stop():

        def log(step: int, metrics: dict[str, Any]) -> None:
            journal.add(step, metrics)
            track(stage.key, step, metrics)
            progress.show(step, {"loss": metrics["loss"], "grad norm": metrics["grad_norm"]})
            for at, key in ((0, "held_out_loss_before"), (step, "held_out_loss")):
                if key in metrics:
                    logger.info(f"Held-out loss at step {at}: {metrics[key]:.4g}")

        train_on(corpus, policy, settings, recipe.seed, checkpoints, stop, log)
