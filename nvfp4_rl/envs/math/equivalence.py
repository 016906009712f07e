"""Symbolic comparison in worker processes, so that it can be cut short from any thread.

The limit counts processor time, so a busy machine does not turn right answers into wrong ones.
"""

import atexit
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)

CPU_SECONDS = 3
MAX_WORKERS = 4
CONDITION_PREFIX = "condition\n"  # marks a set of real numbers for the worker. No respelled text has a line break.


class Worker:
    """One running `equivalence_worker.py`."""

    def __init__(self) -> None:
        # Not multiprocessing: forking is unsafe beside CUDA, and spawning runs the user's script again.
        program = Path(__file__).with_name("equivalence_worker.py")
        self.process = subprocess.Popen(
            [sys.executable, "-P", program, str(CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # SymPy's search order follows string hashes.
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        assert self.process.stdin and self.process.stdout
        self.requests = self.process.stdin
        self.replies = self.process.stdout
        if self.replies.readline() != b"true\n":
            self.stop()
            raise RuntimeError("The math grader could not start. Check that math-verify is installed.")

    def compare(self, label: str, value: str) -> bool | None:
        """Return the verdict, or None if the worker died before giving one."""
        with suppress(BrokenPipeError):
            self.requests.write(json.dumps([label, value]).encode() + b"\n")
        reply = self.replies.readline()
        return json.loads(reply) if reply else None

    def close_pipes(self) -> None:
        self.requests.close()
        self.replies.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.close_pipes()


class WorkerPool:
    """Lends each calling thread a worker, starting them as they are needed."""

    def __init__(self) -> None:
        self.workers: set[Worker] = set()
        self.idle: list[Worker] = []
        self.vacancies = threading.Semaphore(MAX_WORKERS)
        self.delegate: Callable[[str, str], bool | None] | None = None  # is asked first, and may have no verdict

    def are_equal(self, label: str, value: str) -> bool:
        if self.delegate and (verdict := self.delegate(label, value)) is not None:
            return verdict
        with self.vacancies:
            worker = self._borrow()
            verdict = None
            try:
                verdict = worker.compare(label, value)
            finally:
                if verdict is None:  # Dead, or interrupted with a reply still to come.
                    self._retire(worker)
                else:
                    self.idle.append(worker)
        if verdict is None:
            logger.warning("Gave up comparing %.80r with %.80r, so it counts as wrong.", value, label)
        return bool(verdict)

    def stop(self) -> None:
        for worker in list(self.workers):
            self._retire(worker)

    def disown(self) -> None:
        """Start afresh in a forked child, which must neither use its parent's workers nor keep them alive."""
        for worker in self.workers:
            worker.close_pipes()
        self.workers = set()
        self.idle = []
        self.vacancies = threading.Semaphore(MAX_WORKERS)

    def _borrow(self) -> Worker:
        with suppress(IndexError):
            while (worker := self.idle.pop()).process.poll() is not None:
                self._retire(worker)
            return worker
        worker = Worker()
        self.workers.add(worker)
        return worker

    def _retire(self, worker: Worker) -> None:
        worker.stop()
        self.workers.discard(worker)


graders = WorkerPool()
atexit.register(graders.stop)
os.register_at_fork(after_in_child=graders.disown)

are_equal = graders.are_equal
