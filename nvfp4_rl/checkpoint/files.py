"""Writing a checkpoint's folder so that it is whole or absent, and proving it whole later. All ranks take part."""

import errno
import json
import logging
import os
import re
import resource
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from nvfp4_rl.checkpoint.input_profiles import PROFILES
from nvfp4_rl.checkpoint.saved import REMOVED, TENSOR_CHECKSUMS, Saved, checksums, compare_checksums, damaged
from nvfp4_rl.config.migrations import FORMAT_VERSION
from nvfp4_rl.distributed.world import World
from nvfp4_rl.errors import PassingError, UserError
from nvfp4_rl.families.json_files import read_object

_SHARD = re.compile(r"(?:__|model-)(?P<writer>\d+)(?:_\d+\.distcp|\.safetensors)")

logger = logging.getLogger(__name__)


@contextmanager
def atomic_folder(target: Path, state: dict[str, Any], world: World) -> Iterator[Path]:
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
            _seal(partial, state | listing | {"format_version": FORMAT_VERSION})
            if (target / REMOVED).exists():  # the run was set back to before this step
                target.rename(target.with_name(f"{target.name}.{uuid4().hex[:8]}"))
            partial.rename(target)
            _sync(target.parent)
    except (OSError, CheckpointException) as error:
        free = shutil.disk_usage(next(folder for folder in target.parents if folder.exists())).free
        largest = max((file.stat().st_size for file in partial.rglob("*") if file.is_file()), default=0)
        shutil.rmtree(partial, ignore_errors=True)
        raise _write_error(target, error, free, largest) from None
    dist.barrier()


def remove(folder: Path) -> None:
    """Delete a checkpoint, but nothing that the user has put into it or moved out of it.

    Its name or its state goes first, so that a half-deleted folder is never taken for a checkpoint.
    """
    if folder.is_symlink():
        logger.info(f"Removed the link {folder}. What it pointed to stays.")
        folder.unlink()
        return
    try:
        listed = [*Saved.read(folder).files(), "state.json", f"weights/{TENSOR_CHECKSUMS}"]
    except UserError as error:
        logger.warning(f"Not removed, since its own files cannot be told from others: {error}")
        return
    ours = {folder / part for name in listed for part in (Path(name), *Path(name).parents)}
    found = [parent / name for parent, folders, files in folder.walk(top_down=False) for name in (*files, *folders)]
    if ours.issuperset(found):
        shutil.rmtree(folder.rename(folder.with_suffix(".partial")))
        return
    (folder / "state.json").rename(folder / REMOVED)
    for path in filter(ours.__contains__, found):
        with suppress(OSError):  # a folder that is not empty
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
    logger.info(f"Removed the checkpoint in {folder}. The files that you added to it stay.")


def verify(saved: Saved, names: Sequence[str], world: World) -> None:
    """Each rank reads a share of the files."""
    with _raising_together(world):
        saved.verify(_share(names, world))


def verify_weights(folder: Path, world: World) -> None:
    """Verify the tensors of a checkpoint or an export of ours. Its config and tokenizer are free to edit."""
    if not (file := folder / TENSOR_CHECKSUMS).exists():
        return
    expected = read_object(file)
    if absent := expected.keys() - {entry.name for entry in folder.iterdir() if entry.is_file()}:
        raise damaged(folder, f"{min(absent)} is missing")
    with _raising_together(world):
        compare_checksums(folder, {name: expected[name] for name in _share(list(expected), world)})


@contextmanager
def _raising_together(world: World) -> Iterator[None]:
    found = []
    try:
        yield
    except UserError as error:
        found.append(error)
    if anywhere := world.gather(found):
        raise anywhere[0]


def _seal(folder: Path, state: dict[str, Any]) -> None:
    weights = folder / "weights" if (folder / "weights").is_dir() else folder
    tensors = [file for file in weights.iterdir() if file.name.endswith((".distcp", ".metadata", PROFILES))]
    of_tensors = {file.name: state["sha256"][str(file.relative_to(folder))] for file in tensors}
    (weights / TENSOR_CHECKSUMS).write_text(json.dumps(of_tensors, indent=2))
    (folder / "state.json").write_text(json.dumps(state, indent=2))
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def _write_error(target: Path, error: OSError | CheckpointException, free: int, largest_file: int) -> UserError:
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) <= largest_file:
        problem = f"`ulimit -f` allows files of only {limit:,} bytes"
        return UserError(f"could not write {target}: {problem}. Earlier checkpoints are intact.")
    causes = [cause for cause, _ in error.failures.values()] if isinstance(error, CheckpointException) else [error]
    if free < 1 << 20 or any(getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for cause in causes):
        return UserError(f"could not write {target}: the disk is full. Earlier checkpoints are intact.")
    last_line = str(error).strip().splitlines()[-1]
    return PassingError(f"could not write {target}: {last_line}. Earlier checkpoints are intact.")


def _listing(folder: Path, world: World) -> dict[str, dict[str, Any]]:
    names = _share([str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()], world)
    own = [(name, (folder / name).stat().st_size, checksum) for name, checksum in checksums(folder, names).items()]
    files = sorted(world.gather(own))
    return {"files": {name: size for name, size, _ in files}, "sha256": {name: sha256 for name, _, sha256 in files}}


def _share(names: Sequence[str], world: World) -> list[str]:
    """A shard goes to the rank that writes it, whose node has it in its page cache. An export's go round."""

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
