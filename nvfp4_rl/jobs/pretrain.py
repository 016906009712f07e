"""The optional first stage: next-token training, which ends in a Megatron checkpoint for RL to start from."""

import logging
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from nvfp4_rl.checkpoint.files import atomic_folder, remove
from nvfp4_rl.checkpoint.saved import Saved, checkpoint_folders, latest_pretraining
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.corpus import Corpus, load_corpus
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import World
from nvfp4_rl.errors import SettingError
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import build_blueprint, build_model, retention
from nvfp4_rl.jobs.inputs import model_folder
from nvfp4_rl.jobs.planning import precision_plans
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
from nvfp4_rl.train.checkpoints import Checkpoints, save_model
from nvfp4_rl.train.megatron_settings import megatron_settings
from nvfp4_rl.train.packing import MicroBatch, Sample
from nvfp4_rl.train.passes import Passes, Scores, Statistics
from nvfp4_rl.train.trainer import Trainer, lr_scale

logger = logging.getLogger(__name__)


def pretrained(recipe: Recipe, spec: ModelSpec, chat: Chat, world: World, stop: StopSignal) -> Path:
    """Return the stage's result, and make it if it is not there."""
    result = Path(recipe.output_dir, "pretrained")
    begun = latest_pretraining(Path(recipe.output_dir))
    beginning = begun.state.get("beginning", {}) if begun else {}
    corpus = load_corpus(recipe.pretrain, recipe.seed, chat, beginning.get("version") == 1)
    saved = _resumable(begun, recipe, spec, corpus)
    if saved and saved.folder == result:
        return result

    trainer = _build_trainer(recipe, spec, world, saved.weights if saved else model_folder(recipe))
    header = {
        "recipe": recipe.masked(),
        "inputs": {"pretrain.data": corpus.fingerprint},
        "beginning": beginning,
    }
    parent = Path(recipe.output_dir, "pretrain_checkpoints")
    checkpoints = Checkpoints(parent, trainer, chat, retention(recipe, recipe.pretrain.checkpoint_every), header)
    if saved:
        checkpoints.restore(saved, with_optimizer=same_layout(saved, recipe))
        announce_changes(saved, recipe)
    if world.rank == 0:
        record_settings(recipe, spec)
    _train(recipe, trainer, corpus, checkpoints, stop)

    with atomic_folder(result, header | {"step": recipe.pretrain.steps}, world) as folder:
        save_model(trainer.model, chat, folder)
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


def _build_trainer(recipe: Recipe, spec: ModelSpec, world: World, weights: Path | None) -> Trainer:
    plan = precision_plans(recipe, spec).pretraining
    blueprint = build_blueprint(recipe, spec, plan, world, exact=False, recompute=recipe.trainer.recompute)
    return Trainer(
        build_model(recipe, blueprint, world, weights),
        Passes(world, recipe.trainer.micro_batch_tokens, balance_loss=recipe.pretrain.balance_loss),
        recipe.pretrain.optimizer,
        megatron_settings(recipe.megatron),
    )


def _train(recipe: Recipe, trainer: Trainer, corpus: Corpus, checkpoints: Checkpoints, stop: StopSignal) -> None:
    settings = recipe.pretrain
    world = trainer.passes.world
    journal = Journal(Path(recipe.output_dir, "pretrain.jsonl"), checkpoints.step, world.rank == 0)
    progress = Progress("pretrain", checkpoints.step, settings.steps)
    with track_metrics(recipe, "pretrain", checkpoints.step, world.rank == 0) as track, checkpoints.saving_on_stop():
        for step in range(checkpoints.step + 1, settings.steps + 1):
            stop.check(world)
            trainer.seed_rounding(recipe.seed, step)
            batch = _batch(corpus, step, settings.batch_size, trainer.model.blueprint.spec.vocabulary)
            metrics = trainer.step(batch, _cross_entropy, lr_scale(settings.optimizer, step, settings.steps))
            if step < settings.steps:  # the last one is the stage's result
                checkpoints.completed(step)
            journal.add(step, metrics)
            track("pretrain", step, metrics)
            progress.show(step, {"loss": metrics["loss"], "grad norm": metrics["grad_norm"]})
            checkpoints.save_if_due()


def _batch(corpus: Corpus, step: int, size: int, vocabulary: int) -> list[Sample]:
    texts = [corpus.sequence(number) for number in range((step - 1) * size, step * size)]
    if (highest := max(text.tokens.max() for text in texts)) >= vocabulary:
        raise SettingError("pretrain.data", f"it has token {highest}, which the model's vocabulary lacks.")
    weight = torch.tensor(1 / sum(len(text.scored) for text in texts))
    return [Sample(text.tokens, text.scored, {"weight": weight.expand(len(text.scored))}) for text in texts]


def _cross_entropy(scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
    return -(scores["logprobs"] * micro.columns["weight"]).sum(), {}
