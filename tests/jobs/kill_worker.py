"""Kill a run with SIGKILL just before chosen file operations, and resume it. Forking saves each run its imports."""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import tests.preloaded  # noqa: F401
from nvfp4_rl.commands.main import nvfp4_rl

MOMENTS = 10


def run_forked(folder, settings, watcher=None):
    """`watcher` is called before each operation on a file in `folder`. Return the exit status."""

    def audit(event, arguments):
        if event in ("open", "os.rename", "os.mkdir", "shutil.rmtree") and str(arguments[0]).startswith(str(folder)):
            watcher(f"{event} {arguments[0]}")

    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if watcher:
        sys.addaudithook(audit)
    os._exit(nvfp4_rl(["train", *settings, f"output_dir={folder}"]))


def kill_at(moment):
    counter = count()

    def watcher(operation):
        if next(counter) == moment:
            print("Killed at", operation, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    return watcher


if __name__ == "__main__":
    parent, settings = Path(sys.argv[1]), sys.argv[2:]
    with (parent / "operations").open("w") as log:
        assert run_forked(parent / "unbroken", settings, lambda operation: print(operation, file=log, flush=True)) == 0
    operations = len((parent / "operations").read_text().splitlines())
    for number in range(MOMENTS):
        moment = operations * (number + 1) // (MOMENTS + 1)
        assert run_forked(parent / str(number), settings, kill_at(moment)) == -signal.SIGKILL
        assert run_forked(parent / str(number), settings) == 0
