"""The optional first stage: next-token training, which ends in a Megatron checkpoint for RL to start from."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvfp4_rl.checkpoint.files import atomic_folder, remove
from nvfp4_rl.checkpoint.saved import Saved, checkpoint_folders, latest_pretraining
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.corpus import Corpus, load_corpus
from nvfp4_rl.data.released import document_reader
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import Assembly, retention
from nvfp4_rl.jobs.inputs import model_folder
from nvfp4_rl.jobs.mtp import keep_head
from nvfp4_rl.jobs.records import record_settings, track_metrics
from nvfp4_rl.jobs.resuming import (
    announce_changes,
    check_layout,
    check_same_model,
    has_changed,
    same_layout,
    same_pretraining,
)
from nvfp4_rl.report.run_log import Journal, Progress
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.pretraining import pretrain

logger = logging.getLogger(__name__)


def pretrained(job: Assembly, stop: StopSignal) -> Path:
    """Return the stage's result, and make it if it is not there."""
    recipe, spec, world = job.recipe, job.spec, job.world
    result = Path(recipe.output_dir, "pretrained")
    begun = latest_pretraining(Path(recipe.output_dir))
    beginning = begun.state.get("beginning", {}) if begun else {}
    corpus = load_corpus(recipe.pretrain, recipe.seed, job.chat, document_reader(beginning))
    saved = _resumable(begun, recipe, spec, corpus)
    if saved and saved.folder == result:
        return result

    policy = job.pretraining_policy(saved.weights if saved else model_folder(recipe))
    header = {
        "recipe": recipe.masked(),
        "inputs": {"pretrain.data": corpus.fingerprint},
        "beginning": beginning,
    }
    parent = Path(recipe.output_dir, "pretrain_checkpoints")
    checkpoints = Checkpoints(parent, policy, retention(recipe, recipe.pretrain.checkpoint_every), header)
    if saved:
        checkpoints.restore(saved, with_optimizer=same_layout(saved, recipe))
        announce_changes(saved, recipe)
    if world.rank == 0:
        record_settings(recipe, spec)
        policy.mtp_head = keep_head(recipe, spec)
    _train(recipe, policy, corpus, checkpoints, stop)

    with atomic_folder(result, header | {"step": recipe.pretrain.steps}, world) as folder:
        policy.save_model(folder)
    if world.rank == 0:
        for checkpoint in checkpoint_folders(parent):
            remove(checkpoint)
        with suppress(OSError):  # there is none, or it holds files that are not ours
            parent.rmdir()
    logger.info(f"Saved the pretrained model in {result}")
    return result


def _resumable(saved: Saved | None, recipe: Recipe, spec: ModelSpec, corpus: Corpus) -> Saved | None:
    """Return the stage's result or its newest checkpoint. Refuse one that the recipe does not fit."""
    if saved is None:
        return None
    if not same_pretraining(saved, recipe) or has_changed(saved, "pretrain.data", corpus.fingerprint):
        problem = f"{saved.folder} was pretrained with other settings or data. Set another output_dir."
        raise recipe.error("pretrain", problem)
    saved.check_sizes(saved.files())
    check_same_model(saved, recipe, spec)
    if saved.step < recipe.pretrain.steps:
        check_layout(saved, recipe)
    return saved


def _train(recipe: Recipe, policy: Policy, corpus: Corpus, checkpoints: Checkpoints, stop: StopSignal) -> None:
    writer = policy.world.rank == 0
    journal = Journal(Path(recipe.output_dir, "pretrain.jsonl"), checkpoints.step, writer)
    progress = Progress("pretrain", checkpoints.step, recipe.pretrain.steps)
    with track_metrics(recipe, "pretrain", checkpoints.step, writer) as track, checkpoints.saving_on_stop():

        def log(step: int, metrics: dict[str, Any]) -> None:
            journal.add(step, metrics)
            track("pretrain", step, metrics)
            progress.show(step, {"loss": metrics["loss"], "grad norm": metrics["grad_norm"]})

        pretrain(policy, corpus, recipe.pretrain, recipe.seed, checkpoints, stop, log)
