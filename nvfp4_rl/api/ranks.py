"""The processes of a job, as the user's program sees them."""

import codecs
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nvfp4_rl.envs import script_functions
from nvfp4_rl.errors import Outage
from nvfp4_rl.jobs.calls import Failed, LossAnswer, LossQuery, send

_SECONDS_AFTER_A_FAILURE = 30  # for the other ranks to end by themselves, as under torchrun
_POLL_SECONDS = 0.05
_LIBRARIES = [Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in ("lib", sys.platlibdir)]


class Ranks:
    """What they print goes to `sys.stderr` while it waits for them, so a notebook shows it in the right cell."""

    def __init__(self, count: int, functions: Mapping[str, bytes]) -> None:
        self._held = ExitStack()
        self._connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._output, theirs = os.pipe()
        self._held.callback(os.close, self._output)
        self.has_ended = False
        file = Path(self._held.enter_context(TemporaryDirectory(prefix="nvfp4-rl-")), "functions")
        script_functions.write_copies(functions, file)
        variables = {"PYTHONPATH": _own_import_path(), script_functions.VARIABLE: str(file)}
        for own in self._meeting(count):
            self._start(own | variables, theirs)
        os.close(theirs)

    def ask(self, message: object, loss: Callable[[LossQuery], LossAnswer | None] | None = None) -> list[Any]:
        """Send a message to every rank and return their answers, or raise their error."""
        for connection in self._connections:
            self._send(connection, message)
        answers: dict[Connection, Any] = {}
        failures: list[Failed] = []
        while waiting := [each for each in self._connections if each not in answers]:
            if not (ready := wait([self._output, *waiting], _SECONDS_AFTER_A_FAILURE if failures else None)):
                break
            self._show_output()
            for connection in (each for each in waiting if each in ready):
                answer = self._receive(connection)
                if loss and isinstance(answer, LossQuery):
                    self._send(connection, loss(answer))
                else:
                    answers[connection] = answer
            failures = [each for each in answers.values() if isinstance(each, Failed)]
        if failures:
            if len(failures) < len(self._connections):  # they are out of step from here on
                self.close(seconds=0)
            raise failures[0].error
        return [answers[connection] for connection in self._connections]

    def hang_up(self) -> None:
        """Tell them to stop. Any thread may call it."""
        for connection in self._connections:
            with suppress(OSError), socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
                end.shutdown(socket.SHUT_WR)

    def close(self, seconds: float = float("inf")) -> None:
        """Let them stop, which saves a built-in loop. After `seconds`, or at an interrupt, they are killed."""
        if self.has_ended:
            return
        self.has_ended = True
        deadline = time.monotonic() + seconds
        with self._held:
            try:
                self.hang_up()
                while any(each.poll() is None for each in self._processes) and time.monotonic() < deadline:
                    self._show_output()
                    time.sleep(_POLL_SECONDS)
            finally:
                self.kill()
                self._show_output()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def _meeting(self, count: int) -> list[dict[str, str]]:
        """Return the variables by which the ranks find each other."""
        if count == 1:
            return [dict(os.environ)]
        # While it is bound, the port is given to no other program, and the first rank can still listen on it.
        holder = self._held.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address, port = holder.getsockname()
        shared = {"OMP_NUM_THREADS": "1", **os.environ, "MASTER_ADDR": address, "MASTER_PORT": str(port)}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count)]

    def _start(self, variables: dict[str, str], output: int) -> None:
        connection, theirs = Pipe()
        self._connections.append(self._held.enter_context(connection))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "nvfp4_rl.api.rank", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
        self._processes.append(process)

    def _send(self, connection: Connection, message: object) -> None:
        with suppress(ConnectionError):  # waiting for its answer will tell why
            send(connection, message)

    def _receive(self, connection: Connection) -> Any:
        rank = self._connections.index(connection)
        try:
            answer = connection.recv()
        except (EOFError, OSError):
            self.close(_SECONDS_AFTER_A_FAILURE)
            raise self._ending_of(rank) from None
        if isinstance(answer, Failed) and answer.is_fatal:
            # A rank that is killed makes the others fail, and their word may be read first.
            killed = [other for other, process in enumerate(self._processes) if process.poll() == -signal.SIGKILL]
            self.close(_SECONDS_AFTER_A_FAILURE)
            raise self._ending_of(killed[0]) if killed else answer.error
        return answer

    def _ending_of(self, rank: int) -> Outage:
        status = self._processes[rank].returncode
        ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return Outage(f"rank {rank} {ending}.")

    def _show_output(self) -> None:
        while wait([self._output], timeout=0) and (content := os.read(self._output, 1 << 16)):
            print(self._decoder.decode(content), end="", file=sys.stderr, flush=True)


def _own_import_path() -> str:
    """Return where the caller finds its own modules. Python's folders would mislead another Python in a reward."""
    entries = [Path(entry).absolute() for entry in sys.path]
    own = [entry for entry in entries if not any(map(entry.is_relative_to, _LIBRARIES))]
    return os.pathsep.join(map(str, own))
