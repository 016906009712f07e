"""When a stage saves, and which of its checkpoints stay."""

import logging
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvfp4_rl.checkpoint.files import remove
from nvfp4_rl.checkpoint.saved import Saved, checkpoint_folders
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.errors import SettingError, did_you_mean
from nvfp4_rl.report.run_log import conditions_of
from nvfp4_rl.train.policy import Policy

_LOWER_IS_BETTER = ("teacher_kl",)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retention:
    """Save after each `every` steps, unless that is 0, and after step `last`. The newest `keep` stay."""

    every: int
    last: int | None
    keep: int
    seconds_to_save: int | None = None  # between a batch system's warning and its time limit
    keep_best: str | None = None  # the figure of an evaluation whose best checkpoint stays too

    def is_due(self, step: int) -> bool:
        return step == self.last or bool(self.every and step % self.every == 0)


class BestSteps:
    """The best step under each of the conditions that a run was evaluated under, since those do not compare."""

    def __init__(self, figure: str | None) -> None:
        self.step: int | None = None  # the best under the latest conditions. It is 0 if nothing beats the start
        self._figure = figure
        self._bests: dict[object, tuple[float, int]] = {}

    @property
    def to_keep(self) -> list[int]:
        return [step for _, step in self._bests.values()]

    def can_rank(self, figures: Mapping[str, Any]) -> bool:
        """Whether a run can go by its figure. That may be absent from one evaluation, but not from the first."""
        return self._figure is None or self._figure in figures or bool(self._bests)

    def add(self, step: int, figures: Mapping[str, Any]) -> None:
        """Rank a step. The earlier one wins a tie."""
        if self._figure is None:
            return
        if (value := figures.get(self._figure)) is None:
            logger.warning(f"Step {step} has no {self._figure}, so checkpoint.keep_best passes over it.")
            return
        merit = -value if self._figure in _LOWER_IS_BETTER else value
        conditions = conditions_of(figures)
        if conditions not in self._bests or merit > self._bests[conditions][0]:
            self._bests[conditions] = merit, step
        self.step = self._bests[conditions][1]


class Checkpoints:
    def __init__(self, parent: Path, policy: Policy, retention: Retention, header: dict[str, Any]) -> None:
        """`header` goes into every `state.json`: the recipe, and fingerprints of what the stage reads."""
        self.parent = parent
        self._policy = policy
        self._trainer = policy.trainer
        self._retention = retention
        self._header = header
        self._world = policy.world
        self.step = self._saved_step = 0
        self.branch_step: int | None = None  # that it took over from another run, if it goes on from there now
        self._is_saving = False
        self._position: dict[str, Any] = {}
        self._updates = 0  # the trainer's, at the end of that step
        self._pinned: list[int] = []  # steps that earlier settings kept, which are never removed
        self.best = BestSteps(retention.keep_best)

    def restore(self, saved: Saved, with_optimizer: bool = True) -> None:
        self._policy.restore(saved, with_optimizer)
        self.step = self._saved_step = saved.step
        self.branch_step = saved.step if saved.is_branch else None
        self._pinned = [] if saved.is_branch else self._to_pin(saved)
        logger.info(f"Resuming from {saved.folder}")

    def completed(self, step: int, **position: Any) -> None:
        """Note a finished step, and the place in the data after it. From here on, a failure can save it."""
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
        on_disk = checkpoint_folders(self.parent)
        for step, figures in evaluations.items():
            if step in (0, self.step) or self.folder(step) in on_disk:
                self.best.add(step, figures)
        if self.step and self.best.step == self.step:
            self.save()
            self.remove_old()

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Save if the block ends early. A failure removes no older checkpoint: the newest weights may be its cause."""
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
        self.write(self.folder(self.step))
        self._saved_step = self.step
        self._is_saving = False
        if remove_old:
            self.remove_old()

    def write(self, target: Path) -> None:
        start = time.perf_counter()
        self._policy.save(target, self._header | {"step": self.step, "pinned": self._pinned} | self._position)
        self._report(target, time.perf_counter() - start)

    def remove_old(self) -> None:
        if self._world.rank == 0:
            for old in checkpoint_folders(self.parent)[: -self._retention.keep]:
                if old not in map(self.folder, [*self.best.to_keep, *self._pinned]):
                    remove(old)

    def folder(self, step: int) -> Path:
        return self.parent / f"step_{step:08}"

    def _to_pin(self, saved: Saved) -> list[int]:
        """Return the steps never to remove. A resume that keeps less may just have forgotten a setting."""
        then = saved.state["recipe"]["checkpoint"]
        now = self._retention
        if then["keep"] <= now.keep and then.get("keep_best") in (None, now.keep_best):
            return saved.state["pinned"]
        logger.warning(f"The checkpoints that are in {self.parent} now stay until you delete them.")
        return [int(folder.name.removeprefix("step_")) for folder in checkpoint_folders(self.parent)]

    def _report(self, target: Path, seconds: float) -> None:
        logger.info(f"Saved {target} in {seconds:.1f} s")
        allowed = self._retention.seconds_to_save
        if allowed and seconds > allowed / 2:
            logger.warning(
                f"That is over half of launch.slurm.save_seconds, {allowed}. "
                "Raise it, or the save at a time limit may not finish."
            )
