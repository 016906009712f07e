"""Following a job on this machine, and stopping it."""

import os
import signal
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
from torchx.specs import is_terminal

from nvfp4_rl.checkpoint.run_folder import LOGS
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.launch.privacy import kept_private
from nvfp4_rl.launch.watching import Log, collect_signals, exit_status, job_state, show

_POLL_SECONDS = 0.2


def new_log(recipe: Recipe) -> Path:
    return Path(recipe.output_dir, LOGS, f"job-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.log")


def run(experiment: Any, log_file: Path) -> int:
    interrupts = collect_signals(signal.SIGINT, signal.SIGTERM)
    log = Log(log_file)
    collect_signals(signal.SIGHUP)  # a lost terminal is no reason to end a job
    with kept_private(experiment):
        experiment.run(detach=False)
    show(f"Launched {experiment.jobs[0].handle}, with its log in {log_file}\n")
    while not is_terminal(state := job_state(experiment)) and not interrupts:
        log.forward()
        time.sleep(_POLL_SECONDS)
    if interrupts:
        _stop_processes(log, interrupts)
        return 128 + interrupts[0]
    return exit_status(state, log)


def _stop_processes(log: Log, interrupts: list[int]) -> None:
    """Ask the ranks to save and exit, and kill them at the next interrupt."""
    show("Stopping after the update that is under way. Press Ctrl-C again to kill the job.\n")
    seen = len(interrupts)
    asked = set()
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
        time.sleep(_POLL_SECONDS)
    log.finish()


def _is_rank(process: psutil.Process) -> bool:
    """Not torchrun, which may not have started them yet."""
    words = process.cmdline()
    return words[-4:-1] == ["-m", "nvfp4_rl", "train"] and "--standalone" not in words


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
