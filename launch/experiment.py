"""Running a recipe as a NeMo-Run experiment.

NeMo-Run reports success whatever the job does, and its own wait cannot be interrupted cleanly. So this module
watches the job's state and its log.
"""

import re
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nemo_run
import psutil
from torchx.specs import AppState, is_terminal

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.launch import executors

_POLL_SECONDS = {"local": 0.2, "slurm": 2.0}
_RANK_PREFIX = re.compile(r"^\[default\d+\]:", re.MULTILINE)
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def describe(recipe: Recipe) -> str:
    """Return the scripts that would run."""
    with tempfile.TemporaryDirectory() as folder, _experiment(recipe, folder) as experiment:
        experiment.dryrun(log=False, delete_exp_dir=False)
        scripts = sorted(Path(folder).rglob("*.sh"), key=lambda path: len(path.parts))
        return "\n".join(f"# ---- {path.name}\n{path.read_text().strip()}\n" for path in scripts)


def run(recipe: Recipe) -> int:
    """Return an exit status."""
    interrupts: list[int] = []
    with _experiment(recipe) as experiment:
        for number in _INTERRUPTS:
            signal.signal(number, lambda number, _: interrupts.append(number))
        local, (job,) = recipe.launch.executor == "local", experiment.jobs
        experiment.run(detach=not local)
        log = _Log(Path(job.executor.job_dir))
        where = recipe.launch.slurm.ssh.job_dir if recipe.launch.slurm.ssh else job.executor.job_dir
        _show(f"Launched {job.handle}, with logs in {where}\n")
        while not is_terminal(state := _state(experiment, job)) and not interrupts:
            log.forward()
            time.sleep(_POLL_SECONDS[recipe.launch.executor])
        if interrupts and local:
            _stop_processes(log, interrupts)
        elif interrupts and interrupts[0] != signal.SIGHUP:  # a lost terminal is no reason to end a cluster's job
            experiment.cancel(job.id)
        log.forward()
    if interrupts:
        return 128 + interrupts[0]
    if state != AppState.SUCCEEDED:
        _show(f"The job ended as {state.name}.\n")
    return int(state != AppState.SUCCEEDED)


@contextmanager
def _experiment(recipe: Recipe, folder: str | None = None) -> Iterator[Any]:
    options = {"clean_mode": True, "enable_goodbye_message": False, "skip_status_at_exit": True}
    with nemo_run.Experiment("nvfp4-rl", log_level="ERROR", base_dir=folder, **options) as experiment:
        task = nemo_run.Script(inline=executors.script(recipe))
        experiment.add(task, executor=executors.executor(recipe), name="train")
        yield experiment


def _state(experiment: Any, job: Any) -> Any:
    return experiment.status(return_dict=True)[job.id]["status"]


class _Log:
    """Copies what the job writes to this terminal."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}

    def forward(self) -> None:
        for path in sorted([*self._folder.rglob("combined.log"), *self._folder.glob("log-*.out")]):
            with path.open("rb") as file:
                file.seek(self._read.setdefault(path, 0))
                lines, newline, _ = file.read().rpartition(b"\n")
            self._read[path] += len(lines + newline)
            _show(_RANK_PREFIX.sub("", (lines + newline).decode(errors="replace")))


def _show(text: str) -> None:
    with suppress(OSError):  # with the terminal gone, the job must still be watched and stopped
        print(text, end="", flush=True)


def _stop_processes(log: _Log, interrupts: list[int]) -> None:
    """Ask the ranks to save and exit, and kill them at the next interrupt."""
    _show("Stopping after the update that is under way. Press Ctrl-C again to kill the job.\n")
    seen, asked = len(interrupts), set()
    processes: set[psutil.Process] = set()
    while processes := {p for p in processes | set(psutil.Process().children(recursive=True)) if _alive(p)}:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                if len(interrupts) > seen:
                    process.kill()
                elif process not in asked and _is_rank(process):
                    process.terminate()
                    asked.add(process)
        log.forward()
        time.sleep(0.1)


def _is_rank(process: psutil.Process) -> bool:
    """Not torchrun itself, which on a signal would give its ranks only 30 seconds."""
    words = process.cmdline()
    return words[-4:-1] == ["-m", "nvfp4_rl", "train"] and "--standalone" not in words


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
