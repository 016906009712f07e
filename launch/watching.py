"""What the launcher needs to follow a job, wherever that runs."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchx.specs import AppState


class Log:
    """Copies what the job writes to this terminal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read = 0

    def forward(self) -> None:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._read)
            lines, newline, _ = file.read().rpartition(b"\n")
            self._read += len(lines + newline)
            show((lines + newline).decode(errors="replace"))


def collect_signals(*numbers: signal.Signals) -> list[int]:
    """Return a list that grows as these signals arrive."""
    received: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _: received.append(number))
    return received


def job_state(experiment: Any) -> Any:
    (job,) = experiment.jobs
    return experiment.status(return_dict=True)[job.id]["status"]


def exit_status(state: Any, log: Log) -> int:
    log.forward()
    if state == AppState.SUCCEEDED:
        return 0
    show(f"The job ended as {state.name}. Its log is {log.path}\n")
    return 1


def show(text: str) -> None:
    with suppress(OSError):  # with the terminal gone, the job must still be watched
        print(text, end="", flush=True)
