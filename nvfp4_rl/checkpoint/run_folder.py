"""`output_dir`: that it is ours to write to, and that one job has it at a time."""

import fcntl
import os
import socket
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from nvfp4_rl.checkpoint.stages import STAGES
from nvfp4_rl.errors import PassingError, SettingError

LOGS = "logs"  # the launcher's, as job-ID.log
RESPONSES = "responses"  # a run's as step_N.jsonl, and those of the `eval` command as eval-TIME.jsonl
GROUPS = "groups"  # whole training groups, as step_N.jsonl
CARRIED = "carried"  # in a run and beside its checkpoints' weights: a head for multi-token prediction, a vision encoder
TAUGHT = "sft_questions.txt"  # a hash of each. It is not beside the weights, which are published
RECIPE = "recipe.yaml"
RESOLVED_RECIPE = "recipe.resolved.yaml"  # takes its place once a user runs `RECIPE` itself

# A folder is a run if it has a file like one of these, with that text in it.
_SIGNATURES = {
    "precision.json": b'{"trainer": [',
    "checkpoints/step_????????/state.json": b'"format_version"',
    **{f"{stage.result}/state.json": b'"format_version"' for stage in STAGES},
    **{f"{stage.checkpoints}/step_????????/state.json": b'"format_version"' for stage in STAGES},
}
# What a job that has not begun to train leaves, and what a new file system has.
_BEFORE_A_RUN = (".lock", "precision.json.partial", "lost+found")
_REPLACED = (
    "checkpoints",
    "metrics.jsonl",
    "eval.jsonl",
    "episodes.jsonl",
    *(name for stage in STAGES for name in (stage.checkpoints, f"{stage.key}.jsonl")),
    GROUPS,
    CARRIED,
)


class _Hold:
    """A lock on a folder. The system lets go of it however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = _locked(folder)
        self._directory = os.open(folder, os.O_RDONLY)  # while it is open, no new folder can pass for this one

    def check_folder(self) -> None:
        if not _is_at(self._directory, self._folder):
            problem = f"{self._folder} was deleted or replaced while this job ran, so it writes nothing more there."
            raise SettingError("output_dir", problem)

    def check(self) -> None:
        self.check_folder()
        if not _is_at(self._lock.fileno(), self._folder / ".lock"):
            self._lock, lost = _locked(self._folder), self._lock
            lost.close()

    def release(self) -> None:
        os.close(self._directory)
        with self._lock, suppress(OSError):
            self._lock.truncate(0)


_holds: list[_Hold] = []  # this process's


@contextmanager
def exclusive(folder: Path, inputs: Mapping[str, Path]) -> Iterator[None]:
    """Hold the output folder. `inputs` are by their keys."""
    try:
        check_ownership(folder, inputs)
        folder.mkdir(parents=True, exist_ok=True)
        _holds.append(_Hold(folder))
    except OSError as error:
        raise SettingError("output_dir", f"cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    except Exception:
        _holds[-1].check_folder()  # a write that was under way, such as TensorBoard's in its thread, fails first
        raise
    finally:
        _holds.pop().release()


def check_still_held() -> None:
    """Call before writing. A lock does not keep a second job out of a new folder of the same name."""
    for hold in _holds:
        hold.check()


def _locked(folder: Path) -> TextIO:
    with ExitStack() as on_failure:
        lock = on_failure.enter_context((folder / ".lock").open("a+"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            holder = lock.read() or "it has not said which it is"
            raise PassingError(f"output_dir: another job is using {folder}: {holder}.") from None
        except OSError as error:
            problem = f"{folder} needs a file system with flock, which keeps a second job out: {error.strerror}."
            raise SettingError("output_dir", problem) from None
        lock.truncate(0)
        lock.write(_this_process())
        lock.flush()
        os.fsync(lock.fileno())  # for readers on other hosts
        on_failure.pop_all()
    return lock


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:  # NFS calls a deleted file stale
        return False


def check_ownership(folder: Path, inputs: Mapping[str, Path]) -> None:
    """Refuse a folder in which the run would replace or delete what is not its own."""
    if folder.is_dir() and not _is_run(folder) and (foreign := _foreign_entries(folder)):
        listed = ", ".join(foreign[:3]) + (", ..." if len(foreign) > 3 else "")
        raise SettingError(
            "output_dir",
            f"{folder} is neither empty nor a run of nvfp4-rl: it holds {listed}. "
            f"Give the run a folder of its own, such as {folder / 'run'}.",
        )
    replaced = [(folder / name).resolve() for name in _REPLACED]
    for key, path in inputs.items():
        if any(path.resolve().is_relative_to(output) for output in replaced):
            raise SettingError(key, f"this run would replace {path}. Copy it elsewhere, or set another output_dir.")


def recipe_file(folder: Path, sources: Collection[Path]) -> Path:
    """Return where a run whose recipe was read from `sources` records its settings."""
    return folder / RESOLVED_RECIPE if is_among(folder / RECIPE, sources) else recorded_recipe(folder)


def is_occupied(path: Path) -> bool:
    """Whether anything but an empty folder is there."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def is_among(file: Path, others: Collection[Path]) -> bool:
    return file.exists() and any(other.exists() and other.samefile(file) for other in others)


def recorded_recipe(folder: Path) -> Path:
    return folder / (RESOLVED_RECIPE if (folder / RESOLVED_RECIPE).exists() else RECIPE)


def _is_run(folder: Path) -> bool:
    return any(text in file.read_bytes() for pattern, text in _SIGNATURES.items() for file in folder.glob(pattern))


def _foreign_entries(folder: Path) -> list[str]:
    def is_ours(entry: Path) -> bool:
        if entry.name == LOGS and entry.is_dir():
            return all(log.name.startswith("job-") for log in entry.iterdir())
        if entry.name == RESPONSES and entry.is_dir():
            return all(file.name.startswith("eval-") for file in entry.iterdir())
        if entry.name == "checkpoints" and entry.is_dir():  # such as a link to a larger disk
            return not any(entry.iterdir())
        return entry.name in _BEFORE_A_RUN

    return sorted(entry.name for entry in folder.iterdir() if not is_ours(entry))


def _this_process() -> str:
    process = f"process {os.getpid()} on {socket.gethostname()}"
    return f"{process}, in Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else process
