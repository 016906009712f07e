"""Giving a new run a checkpoint of another to begin with. Hard links take no room, and outlive the original."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from nvfp4_rl.checkpoint.run_folder import TAUGHT
from nvfp4_rl.checkpoint.saved import BRANCHED_FROM, TENSOR_CHECKSUMS, Saved, checksums, result_of
from nvfp4_rl.checkpoint.stages import STAGES

ORIGIN = f"{BRANCHED_FROM}.txt"


def is_branch_of(saved: Saved, run: Path) -> bool:
    return (run / ORIGIN).is_file() and (run / ORIGIN).read_bytes() == _origin(saved)


def seed_branch(saved: Saved, run: Path) -> None:
    """Put `saved` into a new run, with the results of the stages before it."""
    earlier = STAGES[: STAGES.index(saved.stage)] if saved.stage else STAGES
    for each in [*(result_of(stage, saved.run) for stage in earlier if _had(saved, stage.key)), saved]:
        if each:
            _link(each, run / _place(each))
    if os.access(saved.run / TAUGHT, os.R_OK):
        shutil.copyfile(saved.run / TAUGHT, run / TAUGHT)
    (run / ORIGIN).write_bytes(_origin(saved))


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)


def _origin(saved: Saved) -> bytes:
    """Its path alone would not tell it from a later run's checkpoint at the same place."""
    return os.fsencode(f"{saved.folder.resolve()}\n{checksums(saved.folder, ['state.json'])['state.json']}\n")


def _had(saved: Saved, key: str) -> bool:
    return bool(saved.state["recipe"].get(key, {}).get("steps"))


def _place(saved: Saved) -> Path:
    if saved.stage and saved.is_result:
        return Path(saved.stage.result)
    return Path(saved.stage.checkpoints if saved.stage else "checkpoints", f"step_{saved.step:08}")


def _link(saved: Saved, target: Path) -> None:
    saved.check_sizes(saved.files())
    for name in saved.files():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(saved.folder / name, target / name)
    with suppress(FileNotFoundError):  # format version 1 has none
        unlisted = saved.weights / TENSOR_CHECKSUMS
        shutil.copyfile(unlisted, target / unlisted.relative_to(saved.folder))
    state = json.loads((saved.folder / "state.json").read_text())  # as written, in its own format version
    (target / "state.json").write_text(json.dumps(state | {BRANCHED_FROM: str(saved.folder.resolve())}, indent=2))
