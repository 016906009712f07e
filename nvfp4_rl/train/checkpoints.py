"""Saving a stage's state so that a crash at any moment leaves a whole checkpoint.

step_00000050/
  weights/      a Megatron checkpoint, with config and tokenizer: it can be any recipe's `model.path`
  training/     optimizer and value head
  state.json    format version, recipe, position in the data, and the size of every file
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.run_folder import FORMAT_VERSION, Saved, checkpoint_folders
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.megatron_checkpoint import save_megatron
from nvfp4_rl.tasks.chat import Chat
from nvfp4_rl.train.stopping import Stopped
from nvfp4_rl.train.trainer import Trainer

logger = logging.getLogger(__name__)


class Checkpoints:
    def __init__(
        self, parent: Path, recipe: Recipe, trainer: Trainer, chat: Chat, every: int, last: int | None, **inputs: str
    ) -> None:
        """Save after each `every` steps and after step `last`. `inputs` are fingerprints of what the stage reads."""
        self._parent, self._recipe, self._trainer, self._chat = parent, recipe, trainer, chat
        self._every, self._last, self._inputs = every, last, inputs
        self.step = self._saved_step = 0
        self._position: dict[str, Any] = {}

    def restore(self, saved: Saved) -> None:
        """Continue from `saved`, whose weights the trainer's model was built with."""
        for key, fingerprint in self._inputs.items():
            if saved.state["inputs"].get(key, fingerprint) != fingerprint:
                problem = f"its content has changed since {saved.folder} was saved. Set another output_dir."
                raise self._recipe.error(key, problem)
        for key, change in saved.changes(self._recipe).items():
            logger.warning(f"{key} changes from {change} at step {saved.step}.")
        if self._recipe.optimizer.schedule == "cosine" and saved.state["recipe"]["steps"] != self._recipe.steps:
            logger.warning("The cosine schedule now ends at another step, so the learning rate jumps.")
        if not (same_layout := saved.same_layout(self._recipe)):
            logger.warning("The layout has changed, so Adam's moments start afresh.")
        self._trainer.load(saved.folder / "training", with_optimizer=same_layout)
        self._trainer.guard.recent_norms = saved.state["recent_norms"]
        self.step = self._saved_step = saved.step
        logger.info(f"Resuming from {saved.folder}")

    def completed(self, step: int, **position: Any) -> None:
        self.step, self._position = step, position
        if step == self._last or (self._every and step % self._every == 0):
            self.save()

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            self.save()
            raise

    def save(self) -> None:
        """Save the last completed step, unless that is done."""
        if self.step == self._saved_step:
            return
        state = {"step": self.step, "inputs": self._inputs, "recent_norms": self._trainer.guard.recent_norms}
        with atomic_folder(self._parent / f"step_{self.step:08}", self._recipe, state | self._position) as folder:
            save_model(self._trainer.model, self._chat, folder / "weights")
            (folder / "training").mkdir(exist_ok=True)
            self._trainer.save(folder / "training")
        self._saved_step = self.step
        if dist.get_rank() == 0:
            for old in checkpoint_folders(self._parent)[: -self._recipe.checkpoint.keep]:
                _remove(old)


def save_model(model: LanguageModel, chat: Chat, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    save_megatron(model, folder)
    if dist.get_rank() == 0:
        (folder / "config.json").write_text(json.dumps(model.blueprint.architecture.config, indent=2))
        generation = {**chat.generation_config, "eos_token_id": sorted(chat.stop_tokens)}
        (folder / "generation_config.json").write_text(json.dumps(generation))
        chat.tokenizer.save_pretrained(folder)


@contextmanager
def atomic_folder(target: Path, recipe: Recipe, state: dict[str, Any]) -> Iterator[Path]:
    """Let all ranks write into a folder that becomes `target` only when it is whole and on the disk."""
    partial, leader = target.with_suffix(".partial"), dist.get_rank() == 0
    try:
        if leader:
            for leftover in target.parent.glob("*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir(parents=True)
        dist.barrier()
        yield partial
        dist.barrier()
        if leader:
            _seal(partial, state | {"format_version": FORMAT_VERSION, "recipe": recipe.model_dump(mode="json")})
            partial.rename(target)
            _sync(target.parent)
    except (OSError, CheckpointException) as error:
        free = shutil.disk_usage(recipe.output_dir).free
        shutil.rmtree(partial, ignore_errors=True)
        cause = "the disk is full" if free < 1 << 20 else str(error).strip().splitlines()[-1]
        raise UserError(f"could not write {target}: {cause}. Earlier checkpoints are intact.") from None
    dist.barrier()


def _remove(folder: Path) -> None:
    """Take the name away first, so that a half-deleted folder is never taken for a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_suffix(".partial")))


def _seal(folder: Path, state: dict[str, Any]) -> None:
    files = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    (folder / "state.json").write_text(json.dumps(state | {"files": files}, indent=2))
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
