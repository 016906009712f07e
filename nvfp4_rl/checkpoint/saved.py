"""A run's checkpoints as files: finding them, and finding out whether they are whole."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvfp4_rl.checkpoint.stages import PRETRAINING, SFT, STAGES, Stage
from nvfp4_rl.config.migrations import FORMAT_VERSION, upgrade_model_config, upgrade_state
from nvfp4_rl.errors import UserError

TENSOR_CHECKSUMS = "tensor_checksums.json"  # beside the weights, so that it stays with a copy of them
REMOVED = "state.removed.json"  # marks a folder that is no checkpoint any more, but holds files of the user's
DRAFTER_FOLDER = "drafter"
BRANCHED_FROM = "branched_from"  # in the state of the checkpoint that a branch begins with

_READERS = 4  # threads of one process that hash files


@dataclass(frozen=True)
class Saved:
    """A whole checkpoint. One that is still being written has another name."""

    folder: Path
    state: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Saved":
        try:
            state = json.loads((folder / "state.json").read_text())
            if (version := state["format_version"]) <= FORMAT_VERSION:
                return cls(folder, upgrade_state(state))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged(folder, f"state.json cannot be read: {error}") from None
        raise UserError(f"{folder} has format version {version}: it needs a newer nvfp4-rl.")

    @classmethod
    def that_holds(cls, weights: Path) -> "Saved | None":
        """Return the checkpoint of ours that a folder of weights is, or is a part of."""
        weights = weights.resolve()
        folder = weights.parent if weights.name == "weights" else weights
        is_ours = (folder / "state.json").is_file() and (weights / ".metadata").is_file()
        return cls.read(folder) if is_ours else None

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def stage(self) -> Stage | None:
        """The supervised stage that saved it, if one did."""
        return next((stage for stage in STAGES if stage.data_key in self.state["inputs"]), None)

    @property
    def is_result(self) -> bool:
        """Whether it is what a supervised stage ended with, and so has no optimizer."""
        return self.weights == self.folder

    @property
    def is_of_rl(self) -> bool:
        """Whether the built-in loop saved it, with a place in the data."""
        return "rollouts" in self.state

    @property
    def is_branch(self) -> bool:
        return BRANCHED_FROM in self.state

    @property
    def has_adapter(self) -> bool:
        return "base" in self.state

    @property
    def run(self) -> Path:
        """The `output_dir` that it lies in, or else the one that it was saved from."""
        parent = self.folder.resolve().parent
        if self.is_result:
            return parent
        lies_in_a_run = parent.name == (self.stage.checkpoints if self.stage else "checkpoints")
        return parent.parent if lies_in_a_run else Path(self.state["recipe"]["output_dir"])

    @property
    def weights(self) -> Path:
        """The folder with the model. A stage's result has nothing else."""
        return self.folder / "weights" if "weights/config.json" in self.state["files"] else self.folder

    @property
    def drafter(self) -> Path:
        """It exists only if the run trains one."""
        return self.folder / DRAFTER_FOLDER

    def model_config(self) -> dict[str, Any]:
        file = self.weights / "config.json"
        try:
            return upgrade_model_config(json.loads(file.read_text()), self.state["format_version"])
        except (OSError, ValueError, RecursionError) as error:
            raise damaged(self.folder, f"{file} cannot be read: {error}") from None

    def files(self, part: Path | None = None) -> list[str]:
        return [name for name in self.state["files"] if (self.folder / name).is_relative_to(part or self.folder)]

    def check_sizes(self, names: Sequence[str]) -> None:
        for name in names:
            file = self.folder / name
            size = self.state["files"][name]
            if (found := file.stat().st_size if file.exists() else 0) != size:
                raise damaged(self.folder, f"{name} has {found:,} of its {size:,} bytes")

    def verify(self, names: Sequence[str]) -> None:
        """Read these files whole. Checkpoints of format version 1 have only their sizes to compare."""
        self.check_sizes(names)
        expected = self.state["sha256"]
        compare_checksums(self.folder, {name: expected[name] for name in names if name in expected})


def compare_checksums(folder: Path, expected: Mapping[str, str]) -> None:
    try:
        found = checksums(folder, list(expected))
    except FileNotFoundError as error:
        raise damaged(folder, f"{error.filename} is missing") from None
    for name in expected:
        if found[name] != expected[name]:
            raise damaged(folder, f"{folder / name} has changed since it was written, by its checksum")


def checksums(folder: Path, names: Sequence[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(_READERS) as readers:
        return dict(zip(names, readers.map(checksum, names), strict=True))


def damaged(folder: Path, cause: str) -> UserError:
    results = [stage.result for stage in STAGES]
    is_of_a_run = any(part.startswith("step_") or part in results for part in folder.parts[-2:])
    advice = " Move that checkpoint away to go on from the one before it." if is_of_a_run else ""
    return UserError(f"{folder} is damaged: {cause}.{advice}")


def checkpoint_folders(parent: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder for folder in parent.glob("step_" + "[0-9]" * 8) if not (folder / REMOVED).exists())


def latest(parent: Path) -> Saved | None:
    folders = checkpoint_folders(parent)
    return Saved.read(folders[-1]) if folders else None


def result_of(stage: Stage, run: Path) -> Saved | None:
    return Saved.read(run / stage.result) if (run / stage.result).exists() else None


def latest_of(stage: Stage, run: Path) -> Saved | None:
    return result_of(stage, run) or latest(run / stage.checkpoints)


def latest_of_any_stage(run: Path) -> Saved | None:
    return latest(run / "checkpoints") or latest_of(SFT, run) or latest_of(PRETRAINING, run)


def checkpoint_at(path: Path) -> Saved:
    """Return the checkpoint that a folder is, or the newest of a run."""
    saved = Saved.read(path) if (path / "training").is_dir() else Saved.that_holds(path) or latest_of_any_stage(path)
    if saved is None:
        raise UserError(f"{path} has no checkpoint. Give the output_dir of a run, or a checkpoint in it.")
    return saved
