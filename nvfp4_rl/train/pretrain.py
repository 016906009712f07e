"""The optional first stage: next-token training, which ends in a Megatron checkpoint for RL to start from."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nvfp4_rl.config.resuming import check_architecture, check_layout, has_changed, same_pretraining
from nvfp4_rl.config.saved import Saved, checkpoint_folders, latest_pretraining
from nvfp4_rl.report.run_log import Journal, Progress
from nvfp4_rl.report.trackers import tracking
from nvfp4_rl.train.checkpoint_files import atomic_folder, remove
from nvfp4_rl.train.checkpoints import Checkpoints, Schedule, save_model
from nvfp4_rl.train.corpus import Corpus, load_corpus
from nvfp4_rl.train.packing import MicroBatch, Sample
from nvfp4_rl.train.passes import Passes, Scores, Statistics
from nvfp4_rl.train.records import record_settings
from nvfp4_rl.train.trainer import Trainer, lr_scale
from nvfp4_rl.train.workbench import Workbench

logger = logging.getLogger(__name__)


def pretrained(bench: Workbench) -> Path:
    """Return the stage's result, and make it if it is not there."""
    recipe, corpus = bench.recipe, load_corpus(bench.recipe, bench.chat)
    result, parent = (Path(recipe.output_dir, name) for name in ("pretrained", "pretrain_checkpoints"))
    inputs = {"pretrain.data": corpus.fingerprint}
    if saved := latest_pretraining(Path(recipe.output_dir)):
        if not same_pretraining(saved, recipe) or has_changed(saved, "pretrain.data", corpus.fingerprint):
            problem = f"{saved.folder} was pretrained with other settings or data. Set another output_dir."
            raise recipe.error("pretrain", problem)
        saved.check_sizes(saved.files())
        check_architecture(saved, recipe, bench.architecture)
        if saved.folder == result:
            return result
        check_layout(saved, recipe)

    trainer = _train(bench, corpus, parent, saved, inputs)
    with atomic_folder(result, recipe, {"step": recipe.pretrain.steps, "inputs": inputs}, bench.world) as folder:
        save_model(trainer.model, bench.chat, folder)
    if bench.world.rank == 0:
        for checkpoint in checkpoint_folders(parent):
            remove(checkpoint)
        with suppress(OSError):  # there is none, or it holds files that are not ours
            parent.rmdir()
    logger.info(f"Saved the pretrained model in {result}")
    return result


def _train(bench: Workbench, corpus: Corpus, parent: Path, saved: Saved | None, inputs: dict[str, str]) -> Trainer:
    recipe, settings, world = bench.recipe, bench.recipe.pretrain, bench.world
    model = bench.model("pretrain", saved.weights if saved else bench.source)
    passes = Passes(world, recipe.trainer.micro_batch_tokens, balance_loss=settings.balance_loss)
    trainer = Trainer(model, passes, settings.optimizer, bench.megatron)
    checkpoints = Checkpoints(parent, recipe, trainer, bench.chat, Schedule(settings.checkpoint_every), inputs)
    if saved:
        checkpoints.restore(saved)
    record_settings(bench)
    journal = Journal(Path(recipe.output_dir, "pretrain.jsonl"), checkpoints.step, world.rank == 0)
    progress = Progress("pretrain", checkpoints.step, settings.steps)
    with tracking(recipe, "pretrain", checkpoints.step, world.rank == 0) as track, checkpoints.saving_on_stop():
        for step in range(checkpoints.step + 1, settings.steps + 1):
            bench.stop.check(world)
            trainer.seed_rounding(recipe.seed, step)
            scale = lr_scale(settings.optimizer, step, settings.steps)
            metrics = trainer.step(_batch(bench, corpus, step), _cross_entropy, scale)
            journal.add(step, metrics)
            track("pretrain", step, metrics)
            progress.show(step, {"loss": metrics["loss"], "grad norm": metrics["grad_norm"]})
            if step < settings.steps:
                checkpoints.completed(step)
    return trainer


def _batch(bench: Workbench, corpus: Corpus, step: int) -> list[Sample]:
    size = bench.recipe.pretrain.batch_size
    samples = [corpus.sequence(number) for number in range((step - 1) * size, step * size)]
    if (highest := max(sample.tokens.max() for sample in samples)) >= bench.architecture.vocabulary:
        raise bench.recipe.error("pretrain.data", f"it has token {highest}, which the model's vocabulary lacks.")
    weight = torch.tensor(1 / sum(len(sample.scored) for sample in samples))
    return [replace(sample, columns={"weight": weight.expand(len(sample.scored))}) for sample in samples]


def _cross_entropy(scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
    return -(scores["logprobs"] * micro.columns["weight"]).sum(), {}
