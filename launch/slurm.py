"""Submitting a Slurm job, following it through its requeues, and stopping it."""

import signal
import time
from pathlib import Path
from typing import Any

from invoke.exceptions import UnexpectedExit
from torchx.specs import is_terminal

from nvfp4_rl.checkpoint.run_folder import LOGS
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.launch.mounts import host_output_dir
from nvfp4_rl.launch.privacy import kept_private
from nvfp4_rl.launch.scripts import quote, quote_path
from nvfp4_rl.launch.watching import Log, collect_signals, exit_status, job_state, show

_LOG_SECONDS = 0.5
# Slurm is asked often about a young job and seldom about an old one, since all users share its controller.
_ASK_SECONDS = (2.0, 60.0)
_STOPPING_SECONDS = 5.0


def run(experiment: Any, recipe: Recipe) -> int:
    (job,) = experiment.jobs
    cluster = _Cluster(job.executor.tunnel, host_output_dir(recipe) / LOGS)
    if queued := cluster.jobs_of_this_run():
        problem = f"Slurm job {queued[0]} is running or queued for {recipe.output_dir}."
        raise recipe.error("output_dir", f"{problem} {_how_to_stop(queued[0])}")
    interrupts = collect_signals(signal.SIGINT)
    departures = collect_signals(signal.SIGTERM, signal.SIGHUP)
    try:
        with kept_private(experiment):
            experiment.run(detach=True)
    except UnexpectedExit as error:
        raise UserError(f"Slurm refused the job: {error.result.stderr.strip()}") from None
    number = job.handle.rpartition("/")[2].partition(";")[0]  # sbatch may add the cluster's name
    log = Log(cluster.create(f"job-{number}.log"))
    show(f"Submitted Slurm job {number}, with its log in {log.path}\n")

    start = next_question = time.monotonic()
    while not (interrupts or departures):
        log.forward()
        if (now := time.monotonic()) >= next_question:
            # Between a time-out and its requeue the job looks ended, but is still in the queue.
            if cluster.state(number) == "" and is_terminal(state := job_state(experiment)):
                return exit_status(state, log)
            next_question = now + min(max((now - start) / 20, _ASK_SECONDS[0]), _ASK_SECONDS[1])
        time.sleep(_LOG_SECONDS)
    if interrupts:
        _stop(cluster, number, log, interrupts, departures)
        return 128 + signal.SIGINT
    show(f"The launcher is leaving, and job {number} goes on. {_how_to_stop(number)}\n")
    return 128 + departures[0]


def _how_to_stop(number: str) -> str:
    return f"To save and end it: scontrol update JobId={number} Requeue=0; scancel --signal=URG {number}"


class _Cluster:
    """Slurm's commands and a run's logs, here or through SSH."""

    def __init__(self, tunnel: Any, logs: Path) -> None:
        self._tunnel = tunnel
        self._logs = logs

    def call(self, command: str) -> Any:
        return self._tunnel.run(command, hide=True, warn=True, in_stream=False)

    def state(self, number: str) -> str | None:
        """Return "" for a job that has left the queue, and None if Slurm does not answer."""
        queue = self._queue()
        return None if queue is None else queue.get(number, "")

    def jobs_of_this_run(self) -> list[str]:
        logs = self.call(f"ls {quote_path(self._logs)}").stdout.split()
        return [number for number in self._queue() or {} if f"job-{number}.log" in logs]

    def create(self, name: str, line: str = "") -> Path:
        path = self._logs / name
        self.call(f"mkdir -p {quote_path(self._logs)} && printf %s {quote(line)} >>{quote_path(path)}")
        return path

    def _queue(self) -> dict[str, str] | None:
        result = self.call('squeue --noheader --all --user="$(id -un)" --format="%i %T"')
        return dict(line.split() for line in result.stdout.splitlines()) if result.ok else None


def _stop(cluster: _Cluster, number: str, log: Log, interrupts: list[int], departures: list[int]) -> None:
    """Ask the ranks to save and exit. `scancel` alone would leave them only Slurm's KillWait."""
    show("Stopping after the update that is under way. Press Ctrl-C again to cancel the job without a save.\n")
    seen = len(interrupts)
    next_question = 0.0
    while len(interrupts) == seen and not departures:
        if time.monotonic() >= next_question:
            if (state := cluster.state(number)) in ("", "PENDING"):
                break
            if state == "RUNNING":  # again each time, since a job that is only starting would miss both
                cluster.create(f"job-{number}.final", "it was stopped from the launcher.")
                cluster.call(f"scancel --signal=URG {number}")
            next_question = time.monotonic() + _STOPPING_SECONDS
        log.forward()
        time.sleep(_LOG_SECONDS)
    if not departures:
        cluster.call(f"scancel {number}")
    log.finish()
