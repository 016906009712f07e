"""What the launcher needs to follow a job, wherever that runs."""

import codecs
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchx.specs import AppState

_PIECE_BYTES = 4 << 20


class Log:
    """Copies what the job writes to this terminal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a piece may end within a character
        self._line_is_open = False

    def forward(self) -> bool:
        """Copy one piece at most, so that a flood costs no memory and delays no Ctrl-C. Say if there is more."""
        piece = b""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._read)
            piece = file.read(_PIECE_BYTES)
        if piece:
            self._read += len(piece)
            self._line_is_open = not piece.endswith(b"\n")
            show(self._decoder.decode(piece))
        return len(piece) == _PIECE_BYTES

    def finish(self) -> None:
        while self.forward():
            pass
        show(self._decoder.decode(b"", final=True) + ("\n" if self._line_is_open else ""))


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
    log.finish()
    if state == AppState.SUCCEEDED:
        return 0
    show(f"The job ended as {state.name}. Its log is {log.path}\n")
    return 1


def show(text: str) -> None:
    with suppress(OSError):  # with the terminal gone, the job must still be watched
        print(text, end="", flush=True)
