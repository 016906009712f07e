"""The process that workers are forked from. It imports the user's modules once, so that a worker starts at once.

The sampler's own process cannot serve: it has CUDA and threads, which do not survive a fork. `multiprocessing`'s fork
server cannot either: it runs the main script again in every child, and there is one for the whole process.
"""

import ctypes
import fcntl
import logging
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NamedTuple
from urllib.request import getproxies_environment

from nvfp4_rl.envs.loading import code_fingerprint
from nvfp4_rl.envs.scoring import RewardSignature, Scoring
from nvfp4_rl.envs.workers.forks import ending_children, keep_from_children
from nvfp4_rl.envs.workers.sharing import Activity
from nvfp4_rl.envs.workers.worker import Worker, loaded
from nvfp4_rl.errors import UserError

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(int(sys.argv[1]))"
_SECONDS_TO_LEAVE = 5  # for idle workers to flush the user's files
_IMPORT_SECONDS = 15  # beside a call's time: a quick reward may import a large library
_PR_SET_PDEATHSIG = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inspection:
    """What importing the user's modules showed."""

    signatures: dict[Scoring, RewardSignature]
    survives_fork: bool  # no thread, pipe, socket or readable file was opened, which a fork would lose or share
    uses_gpu: bool
    code: str  # a fingerprint of the user's files


class Started(NamedTuple):
    """A new worker. The first message in `calls` says that it has imported the user's modules."""

    pid: int
    calls: Connection
    comparisons: Connection
    activity: Activity


@cache
def inspect_functions(scorings: tuple[Scoring, ...], timeout: float) -> Inspection:
    """Check the functions and their signatures, without bringing them into this process."""
    fork_server = ForkServer()
    try:
        return fork_server.load(scorings, timeout)
    finally:
        fork_server.close()


def await_import(connection: Connection, scorings: Sequence[Scoring], timeout: float) -> Inspection:
    """Return what the process at the other end found when it imported them."""
    names = ", ".join(dict.fromkeys(name for scoring in scorings for name in scoring.functions))
    try:
        if not connection.poll(_IMPORT_SECONDS):
            logger.warning(f"Still importing {names}.")
            if not connection.poll(timeout):
                limit = f"data.timeout, {timeout:g} s, and {_IMPORT_SECONDS} s more"
                raise UserError(f"importing {names} did not finish within {limit}.")
        found = connection.recv()
    except (EOFError, OSError):
        raise UserError(f"the process that imported {names} has ended.") from None
    if isinstance(found, UserError):
        raise found
    return found


class ForkServer:
    """The sampler's handle on the fork server. Any thread may call it."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._lock = threading.Lock()
        self._has_loaded = False
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                env=os.environ | _without_a_proxy_for_loopback(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the job's to handle
            )

    def load(self, scorings: Sequence[Scoring], timeout: float) -> Inspection:
        with self._lock:
            self._connection.send(("load", scorings))
            found = await_import(self._connection, scorings, timeout)
        self._has_loaded = True
        return found

    def start_worker(self, scorings: Sequence[Scoring]) -> Started:
        (calls, its_calls), (comparisons, its_comparisons) = Pipe(), Pipe()
        with its_calls, its_comparisons, os.fdopen(os.memfd_create("activity"), "rb") as memory:
            handed = [its_calls.fileno(), its_comparisons.fileno(), memory.fileno()]
            return Started(self._ask("start", scorings, handed), calls, comparisons, Activity(memory.fileno()))

    def end_worker(self, pid: int) -> int:
        """Kill it with all that it started, and return its exit status: a signal's number if that is negative."""
        return self._ask("end", pid)

    def close(self) -> None:
        if not self._has_loaded:  # it would not notice while it imports, and has no workers yet
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with self._lock:
            self._connection.close()
        try:
            self.process.wait(2 * _SECONDS_TO_LEAVE)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def _ask(self, what: str, argument: Any, handed: Sequence[int] = ()) -> Any:
        with self._lock:
            try:
                self._connection.send((what, argument))
                for descriptor in handed:
                    send_handle(self._connection, descriptor, self.process.pid)
                return self._connection.recv()
            except (EOFError, OSError):
                raise UserError("the process that imports the rewards and environments has ended.") from None


def _without_a_proxy_for_loopback() -> dict[str, str]:
    """Agents would else send their requests for the endpoint, with their keys, to a cluster's HTTP proxy."""
    hosts = getproxies_environment().get("no", "")
    return {} if hosts == "*" else dict.fromkeys(("no_proxy", "NO_PROXY"), f"{hosts},127.0.0.1".lstrip(","))


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    keep_from_children(connection)
    workers: set[int] = set()
    with suppress(EOFError, ConnectionError):  # the sampler has ended, perhaps by force
        while True:
            what, argument = connection.recv()
            if what == "load":
                with _dying_with_the_sampler(connection):
                    connection.send(_load(argument))
            elif what == "start":
                workers.add(pid := _fork(connection, argument))
                connection.send(pid)
            else:
                workers.remove(argument)
                connection.send(_end(argument))
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    for pid in workers:
        while time.monotonic() < deadline and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.005)
        _end(pid)


@contextmanager
def _dying_with_the_sampler(connection: Connection) -> Iterator[None]:
    """Have the kernel kill this process if the sampler dies within the block.

    An import that hangs would outlive the job, since nothing reads the connection meanwhile.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if connection.poll():  # it is gone already
        raise EOFError
    yield
    prctl(_PR_SET_PDEATHSIG, 0)


def _load(scorings: Sequence[Scoring], inspecting: bool = True) -> Inspection | UserError:
    before = _channels()
    try:
        with ending_children():
            signatures = {scoring: loaded(scoring).signature for scoring in scorings}
    except UserError as error:
        return error
    torch = sys.modules.get("torch")
    uses_gpu = torch is not None and torch.cuda.is_initialized()
    survives_fork = threading.active_count() == 1 and _channels() <= before and not uses_gpu
    code = code_fingerprint([name for scoring in scorings for name in scoring.functions]) if inspecting else ""
    return Inspection(signatures, survives_fork, uses_gpu, code)


def _channels() -> set[int]:
    """Return the open pipes, sockets and readable files. Forks may share a log's position, but not a reader's."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):  # the listing's own is closed by now
            kind = stat.S_IFMT(os.fstat(descriptor).st_mode)
            is_readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if kind in (stat.S_IFIFO, stat.S_IFSOCK) or (kind == stat.S_IFREG and is_readable):
                found.add(descriptor)
    return found


def _fork(connection: Connection, scorings: Sequence[Scoring]) -> int:
    descriptors = calls, comparisons, activity = [recv_handle(connection) for _ in range(3)]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if pid := os.fork():
        os.setpgid(pid, pid)
        for descriptor in descriptors:
            os.close(descriptor)
        return pid
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads are gone, and it would wait for them for ever
    sampler, graders = Connection(calls), Connection(comparisons)
    keep_from_children(sampler)
    keep_from_children(graders)
    with suppress(ConnectionError):
        sampler.send(_load(scorings, inspecting=False))
    Worker(sampler, graders, Activity(activity)).serve()
    sys.exit()


def _end(pid: int) -> int:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
