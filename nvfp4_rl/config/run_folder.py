"""What a run keeps in `output_dir`, and whether a recipe may continue from it."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError

FORMAT_VERSION = 1

# Changing these would make the saved weights, optimizer state or data position mean something else.
_BINDING = ("seed", "model.", "pretrain.", "precision.", "data.", "algorithm.name", "optimizer.offload")
_PRETRAINING = ("seed", "model.path", "model.config", "model.tokenizer", "pretrain.")
_INCIDENTAL = (
    "output_dir",
    "steps",
    "checkpoint.",
    "logging.",
    "pretrain.checkpoint_every",
    "launch.executor",
    "launch.slurm.",
)


@dataclass(frozen=True)
class Saved:
    """A whole checkpoint. One that is still being written has another name."""

    folder: Path
    state: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Saved":
        try:
            state = json.loads((folder / "state.json").read_text())
        except (OSError, ValueError) as error:
            raise damaged(folder, f"state.json cannot be read: {error}") from None
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {state['format_version']}: it needs a newer nvfp4-rl.")
        return cls(folder, state)

    @property
    def step(self) -> int:
        return self.state["step"]

    def changes(self, recipe: Recipe) -> dict[str, str]:
        """Return the settings that differ from those it was made with. Newer keys count as their defaults."""
        then = flatten(Recipe.model_validate(self.state["recipe"]).model_dump(mode="json"))
        now = flatten(recipe.model_dump(mode="json"))
        differing = (key for key in then | now if then.get(key) != now.get(key) and not key.startswith(_INCIDENTAL))
        return {key: f"{then.get(key)!r} to {now.get(key)!r}" for key in differing}

    def same_pretraining(self, recipe: Recipe) -> bool:
        return not any(key.startswith(_PRETRAINING) for key in self.changes(recipe))

    def same_layout(self, recipe: Recipe) -> bool:
        """Whether the optimizer's buffers, which are saved by place and not by name, lie as they did."""
        then, now = (
            (each.parallel, each.trainer_ranks, each.trainer.spec, each.megatron)
            for each in (Recipe.model_validate(self.state["recipe"]), recipe)
        )
        return then == now

    def verify(self) -> None:
        for name, size in self.state["files"].items():
            file = self.folder / name
            if (found := file.stat().st_size if file.exists() else 0) != size:
                raise damaged(self.folder, f"{name} has {found:,} of its {size:,} bytes")


def damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"{folder} is damaged: {cause}. Move it away to go on from the checkpoint before it.")


def checkpoint_folders(parent: Path) -> list[Path]:
    """Oldest first."""
    return sorted(parent.glob("step_" + "[0-9]" * 8))


def latest(parent: Path) -> Saved | None:
    folders = checkpoint_folders(parent)
    return Saved.read(folders[-1]) if folders else None


def resumable(recipe: Recipe) -> Saved | None:
    """Return the RL checkpoint to go on from, if there is one. Refuse one that the recipe does not fit."""
    saved = latest(Path(recipe.output_dir, "checkpoints"))
    if saved is None:
        return None
    if recipe.self_check:
        raise recipe.error("output_dir", f"a self-check cannot resume {saved.folder}. Set another output_dir.")
    finished = saved.step >= recipe.steps
    for key, change in saved.changes(recipe).items():
        if finished or key.startswith(_BINDING):
            raise recipe.error(
                key,
                f"changed from {change}, but {recipe.output_dir} holds {'a finished run' if finished else 'a run'} "
                f"of {saved.step} steps with the old value. Set another output_dir, or delete that one.",
            )
    check_layout(saved, recipe)
    saved.verify()
    return saved


def check_layout(saved: Saved, recipe: Recipe) -> None:
    if not saved.same_layout(recipe) and not recipe.checkpoint.reset_optimizer:
        raise recipe.error(
            "parallel",
            f"{saved.folder} was saved under another layout, trainer.spec or megatron section. Its weights load under "
            "any, but its optimizer state does not. Set checkpoint.reset_optimizer=true to start Adam afresh.",
        )


@contextmanager
def exclusive(recipe: Recipe) -> Iterator[None]:
    """Hold the output folder. The system lets go of it however the process ends."""
    folder = Path(recipe.output_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise recipe.error("output_dir", f"cannot write to {folder}: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise recipe.error("output_dir", f"another job is using {folder}.") from None
        except OSError as error:
            problem = f"{folder} needs a file system with flock, which keeps a second job out: {error.strerror}."
            raise recipe.error("output_dir", problem) from None
        yield


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
