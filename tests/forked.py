"""The command line in real processes that are forked from one which has done the imports. For CPU jobs only."""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import HANG_SECONDS, TINY

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


class Command:
    """A running `nvfp4-rl`. `before` is called in it first, and must be importable."""

    def __init__(self, *arguments, env=None, cwd=None, before=None):
        self.arguments = list(map(str, arguments))
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = _CONTEXT.Process(target=_main, args=(self.arguments, self._output.name, env or {}, cwd, before))
        self.process.start()

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def finish(self, check=True):
        self.process.join(HANG_SECONDS)
        self.process.kill()
        result = subprocess.CompletedProcess(self.arguments, self.process.exitcode, self.output)
        assert result.returncode is not None, f"it hangs:\n{result.stdout[-6000:]}"
        assert result.returncode == 0 or not check, result.stdout[-6000:]
        return result


def nvfp4_rl(*arguments, check=True, **options):
    return Command(*arguments, **options).finish(check)


def train(folder, *settings, recipe=TINY, **options):
    return nvfp4_rl("train", recipe, f"output_dir={folder}", *settings, **options)


def start_ranks(ranks, folder, *settings, **options):
    """Start them as on nodes of their own: nothing ends one because another has ended."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    arguments = ("train", TINY, f"output_dir={folder}", *settings)
    return [Command(*arguments, env=meeting | {"RANK": str(rank)}, **options) for rank in range(ranks)]


def _main(arguments, output, env, cwd, before):
    from nvfp4_rl.commands import main

    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.update(env)
    os.chdir(cwd or ".")
    if before:
        before()
    sys.exit(main.nvfp4_rl(arguments))
