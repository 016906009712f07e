"""Symbolic comparison in grader processes, so that it can be cut short from any thread.

The limit counts processor time, so a busy machine does not turn right answers into wrong ones.

A reward's worker cannot compare in its own process: the limit kills the process, and a grader also caps its memory and
patches SymPy, which would all reach the user's code. So workers send comparisons to their sampler's few graders.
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
MAX_GRADERS = 4
CONDITION_PREFIX = "condition\n"  # marks a set of real numbers for the grader. No respelled text has a line break.


class Grader:
    """One running `sympy_grader.py`."""

    def __init__(self) -> None:
        # Not multiprocessing: forking is unsafe beside CUDA, and spawning runs the user's script again.
        program = Path(__file__).with_name("sympy_grader.py")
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
        """Return the verdict, or None if the grader died before giving one."""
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


class GraderPool:
    """Lends each calling thread a grader, starting them as they are needed."""

    def __init__(self) -> None:
        self.running: set[Grader] = set()
        self.idle: list[Grader] = []
        self.vacancies = threading.Semaphore(MAX_GRADERS)
        self.delegate: Callable[[str, str], bool | None] | None = None  # is asked first, and may have no verdict

    def are_equal(self, label: str, value: str) -> bool:
        if self.delegate and (verdict := self.delegate(label, value)) is not None:
            return verdict
        with self.vacancies:
            grader = self._borrow()
            verdict = None
            try:
                verdict = grader.compare(label, value)
            finally:
                if verdict is None:  # Dead, or interrupted with a reply still to come.
                    self._retire(grader)
                else:
                    self.idle.append(grader)
        if verdict is None:
            logger.warning("Gave up comparing %.80r with %.80r, so it counts as wrong.", value, label)
        return bool(verdict)

    def stop(self) -> None:
        for grader in list(self.running):
            self._retire(grader)

    def disown(self) -> None:
        """Start afresh in a forked child, which must neither use its parent's graders nor keep them alive."""
        for grader in self.running:
            grader.close_pipes()
        self.running = set()
        self.idle = []
        self.vacancies = threading.Semaphore(MAX_GRADERS)

    def _borrow(self) -> Grader:
        with suppress(IndexError):
            while (grader := self.idle.pop()).process.poll() is not None:
                self._retire(grader)
            return grader
        grader = Grader()
        self.running.add(grader)
        return grader

    def _retire(self, grader: Grader) -> None:
        grader.stop()
        self.running.discard(grader)


graders = GraderPool()
atexit.register(graders.stop)
os.register_at_fork(after_in_child=graders.disown)

are_equal = graders.are_equal
