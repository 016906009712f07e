"""The optional first stage: next-token training, which ends in a Megatron checkpoint for RL to start from."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.config.run_folder import Saved, check_layout, latest
from nvfp4_rl.report.run_log import Journal, Progress
from nvfp4_rl.report.trackers import tracking
from nvfp4_rl.train.checkpoints import Checkpoints, atomic_folder, save_model
from nvfp4_rl.train.corpus import Corpus, load_corpus
from nvfp4_rl.train.packing import MicroBatch, Sample
from nvfp4_rl.train.passes import Passes, Scores, Statistics
from nvfp4_rl.train.trainer import Trainer, lr_scale
from nvfp4_rl.train.workbench import Workbench

logger = logging.getLogger(__name__)


def pretrained(bench: Workbench) -> Path:
    """Return the stage's result, and make it if it is not there."""
    recipe, corpus = bench.recipe, load_corpus(bench.recipe, bench.chat)
    result, parent = (Path(recipe.output_dir, name) for name in ("pretrained", "pretrain_checkpoints"))
    saved = Saved.read(result) if result.exists() else latest(parent)
    if saved:
        if not saved.same_pretraining(recipe) or saved.state["inputs"]["pretrain.data"] != corpus.fingerprint:
            problem = f"{saved.folder} was pretrained with other settings or data. Set another output_dir."
            raise recipe.error("pretrain", problem)
        saved.verify()
    if saved and saved.folder == result:
        return result

    trainer = _train(bench, corpus, parent, saved)
    state = {"step": recipe.pretrain.steps, "inputs": {"pretrain.data": corpus.fingerprint}}
    with atomic_folder(result, recipe, state) as folder:
        save_model(trainer.model, bench.chat, folder)
    if dist.get_rank() == 0:
        shutil.rmtree(parent, ignore_errors=True)
    logger.info(f"Saved the pretrained model in {result}")
    return result


def _train(bench: Workbench, corpus: Corpus, parent: Path, saved: Saved | None) -> Trainer:
    recipe, settings, world = bench.recipe, bench.recipe.pretrain, bench.world
    model = bench.model("pretrain", saved.folder / "weights" if saved else bench.source)
    passes = Passes(world, recipe.trainer.micro_batch_tokens, balance_loss=settings.balance_loss)
    trainer = Trainer(model, passes, settings.optimizer, bench.megatron)
    inputs = {"pretrain.data": corpus.fingerprint}
    checkpoints = Checkpoints(parent, recipe, trainer, bench.chat, settings.checkpoint_every, None, **inputs)
    if saved:
        check_layout(saved, recipe)
        checkpoints.restore(saved)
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
