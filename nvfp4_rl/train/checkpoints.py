"""When a stage saves, what it saves, and going on from that.

step_00000050/
  weights/      a Megatron checkpoint, with config and tokenizer: it can be any recipe's `model.path`,
                unless it holds only an adapter. A scale search's profiles lie there too
  training/     optimizer and value head
  state.json    format version, recipe, position in the data, and the size and checksum of every file
"""

import json
import logging
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nvfp4_rl.checkpoint.adapters import load_adapters, save_adapters
from nvfp4_rl.checkpoint.files import atomic_folder, remove, verify
from nvfp4_rl.checkpoint.input_profiles import save_input_profiles
from nvfp4_rl.checkpoint.megatron import save_megatron
from nvfp4_rl.checkpoint.run_folder import check_still_held
from nvfp4_rl.checkpoint.saved import Saved, checkpoint_folders
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.errors import SettingError, did_you_mean
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.train.best import BestSteps
from nvfp4_rl.train.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retention:
    """Save after each `every` steps, unless that is 0, and after step `last`. The newest `keep` stay."""

    every: int
    last: int | None
    keep: int
    seconds_to_save: int | None = None  # between a batch system's warning and its time limit
    keep_best: str | None = None  # the figure of an evaluation whose highest checkpoint stays too

    def is_due(self, step: int) -> bool:
        return step == self.last or bool(self.every and step % self.every == 0)


class Checkpoints:
    def __init__(
        self, parent: Path, trainer: Trainer, chat: Chat, retention: Retention, header: dict[str, Any]
    ) -> None:
        """`header` goes into every `state.json`: the recipe, and fingerprints of what the stage reads."""
        self.parent = parent
        self._trainer = trainer
        self._chat = chat
        self._retention = retention
        self._header = header
        self._world = trainer.passes.world
        self.step = self._saved_step = 0
        self._is_saving = False
        self._position: dict[str, Any] = {}
        self._updates = 0  # the trainer's, at the end of that step
        self._pinned: list[int] = []  # steps that earlier settings kept, which are never removed
        self.best = BestSteps(retention.keep_best)

    def restore(self, saved: Saved, with_optimizer: bool = True) -> None:
        """Continue from `saved`, whose weights the trainer's model was built with, unless they are an adapter's."""
        if self._trainer.model.blueprint.adapters:
            load_adapters(self._trainer.model, saved.weights, self._world)
        verify(saved, saved.files(saved.folder / "training"), self._world)
        self._trainer.load(saved.folder / "training", with_optimizer)
        self._trainer.guard.recent_norms = saved.state["recent_norms"]
        self.step = self._saved_step = saved.step
        self._pinned = self._to_pin(saved)
        logger.info(f"Resuming from {saved.folder}")

    def completed(self, step: int, **position: Any) -> None:
        """From here on, a failure can save this step."""
        self.step = step
        self._position = position
        self._updates = self._trainer.updates

    def save_if_due(self) -> None:
        if self._retention.is_due(self.step):
            self.save()

    def evaluated(self, figures: Mapping[str, Any]) -> None:
        """Keep the last completed step if it is the best so far."""
        if not self.best.can_rank(figures):
            name = self._retention.keep_best or ""
            problem = f"evaluations have {', '.join(figures)}, but no '{name}'.{did_you_mean(name, figures)}"
            raise Stopped(SettingError("checkpoint.keep_best", problem))
        self.consider({self.step: figures})

    def consider(self, evaluations: Mapping[int, Mapping[str, Any]]) -> None:
        """Rank those of these steps that can still be had."""
        for step, figures in evaluations.items():
            if step in (0, self.step) or self.folder(step) in checkpoint_folders(self.parent):
                self.best.add(step, figures)
        if self.step and self.best.step == self.step:
            self.save()
            self._remove_old()

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """A failure removes no older checkpoint, since the newest weights may be its cause."""
        try:
            yield
        except Stopped as stopped:
            self.save(remove_old=stopped.failure is None)
            raise
        except FloatingPointError as error:  # the guard's, on every rank
            if self._trainer.updates != self._updates:  # the weights are in the middle of a step
                raise
            self.save(remove_old=False)
            raise Stopped(error) from None
        except Exception as error:
            # Among several ranks, the others may be anywhere. A save that failed would only fail again.
            if self._world.size == 1 and self._trainer.updates == self._updates and not self._is_saving:
                traceback.clear_frames(error.__traceback__)  # they hold the activations that may have filled the card
                self.save(remove_old=False)
            raise

    def save(self, remove_old: bool = True) -> None:
        """Save the last completed step, unless that is done."""
        if self.step == self._saved_step:
            return
        self._is_saving = True
        check_still_held()
        start = time.perf_counter()
        target = self.folder(self.step)
        state = {"step": self.step, "recent_norms": self._trainer.guard.recent_norms, "pinned": self._pinned}
        with atomic_folder(target, self._header | state | self._position, self._world) as folder:
            save_model(self._trainer.model, self._chat, folder / "weights")
            if self._world.rank == 0:
                save_input_profiles(self._trainer.model.input_profiles, folder)
            (folder / "training").mkdir(exist_ok=True)
            self._trainer.save(folder / "training")
        self._saved_step = self.step
        self._is_saving = False
        self._report(target, time.perf_counter() - start)
        if remove_old:
            self._remove_old()

    def folder(self, step: int) -> Path:
        return self.parent / f"step_{step:08}"

    def _to_pin(self, saved: Saved) -> list[int]:
        """A resume that keeps less, perhaps because a setting was forgotten, deletes nothing that was kept before."""
        then = saved.state["recipe"]["checkpoint"]
        now = self._retention
        if then["keep"] <= now.keep and then.get("keep_best") in (None, now.keep_best):
            return saved.state["pinned"]
        logger.warning(f"The checkpoints that are in {self.parent} now stay until you delete them.")
        return [int(folder.name.removeprefix("step_")) for folder in checkpoint_folders(self.parent)]

    def _remove_old(self) -> None:
        if self._world.rank == 0:
            for old in checkpoint_folders(self.parent)[: -self._retention.keep]:
                if old not in map(self.folder, [*self.best.to_keep, *self._pinned]):
                    remove(old)

    def _report(self, target: Path, seconds: float) -> None:
        logger.info(f"Saved {target} in {seconds:.1f} s")
        allowed = self._retention.seconds_to_save
        if allowed and seconds > allowed / 2:
            logger.warning(
                f"That is over half of launch.slurm.save_seconds, {allowed}. "
                "Raise it, or the save at a time limit may not finish."
            )


def save_model(model: LanguageModel, chat: Chat, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if model.blueprint.adapters:
        save_adapters(model, folder)
    else:
        save_megatron(model, folder)
    if dist.get_rank() == 0:
        (folder / "config.json").write_text(json.dumps(model.blueprint.spec.config, indent=2))
        generation = {**chat.generation_config, "eos_token_id": sorted(chat.stop_tokens)}
        (folder / "generation_config.json").write_text(json.dumps(generation))
        chat.save_tokenizer(folder)
