"""Writing a checkpoint's folder so that it is whole or absent, and proving it whole later. All ranks take part."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from nvfp4_rl.config.migrations import FORMAT_VERSION
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.saved import Saved, checksums
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.parallel import World

_SHARD = re.compile(r"__(?P<writer>\d+)_\d+\.distcp")


@contextmanager
def atomic_folder(target: Path, recipe: Recipe, state: dict[str, Any], world: World) -> Iterator[Path]:
    """Let all ranks write into a folder that becomes `target` only when it is whole and on the disk."""
    partial = target.with_suffix(".partial")
    try:
        if world.rank == 0:
            for leftover in (partial, *target.parent.glob("step_" + "[0-9]" * 8 + ".partial")):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir(parents=True)
        dist.barrier()
        yield partial
        dist.barrier()
        listing = _listing(partial, world)
        if world.rank == 0:
            header = {"format_version": FORMAT_VERSION, "recipe": recipe.model_dump(mode="json")}
            (partial / "state.json").write_text(json.dumps(state | header | listing, indent=2))
            for path in (*partial.rglob("*"), partial):
                _sync(path)
            partial.rename(target)
            _sync(target.parent)
    except (OSError, CheckpointException) as error:
        free = shutil.disk_usage(recipe.output_dir).free
        shutil.rmtree(partial, ignore_errors=True)
        cause = "the disk is full" if free < 1 << 20 else str(error).strip().splitlines()[-1]
        raise UserError(f"could not write {target}: {cause}. Earlier checkpoints are intact.") from None
    dist.barrier()


def remove(folder: Path) -> None:
    """Take the name away first, so that a half-deleted folder is never taken for a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_suffix(".partial")))


def verify(saved: Saved, names: Sequence[str], world: World) -> None:
    """Each rank reads a share of the files, and all of them raise what any has found."""
    found = []
    try:
        saved.verify(_share(names, world))
    except UserError as error:
        found.append(error)
    for damage in world.gather(found):
        raise damage


def verify_weights(folder: Path, world: World) -> None:
    """Verify the tensors of a Megatron checkpoint, if a run wrote it. Its config and tokenizer are free to edit."""
    if saved := Saved.that_holds(folder):
        verify(saved, [name for name in saved.files(folder) if name.endswith((".distcp", ".metadata"))], world)


def _listing(folder: Path, world: World) -> dict[str, dict[str, Any]]:
    names = _share([str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()], world)
    own = [(name, (folder / name).stat().st_size, checksum) for name, checksum in checksums(folder, names).items()]
    files = sorted(world.gather(own))
    return {"files": {name: size for name, size, _ in files}, "sha256": {name: sha256 for name, _, sha256 in files}}


def _share(names: Sequence[str], world: World) -> list[str]:
    """A shard goes to the rank that writes it, whose node has it in its page cache."""

    def reader(name: str) -> int:
        shard = _SHARD.fullmatch(Path(name).name)
        return int(shard["writer"]) % world.size if shard else 0

    return [name for name in names if reader(name) == world.rank]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
