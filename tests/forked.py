"""Commands and scripts in real processes that are forked from one which has done the imports. For CPU jobs only."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

from tests.processes import HANG_SECONDS, TINY, reserved_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def _as_nvfp4_rl(arguments):
    from nvfp4_rl.commands import main

    sys.exit(main.nvfp4_rl(arguments))


def _as_python(arguments):
    option, target, *rest = arguments
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(target, run_name="__main__")
    else:
        exec(target, {"__name__": "__main__"})


class Command:
    """A running `nvfp4-rl`. `before` is called in it first, and must be importable."""

    def __init__(self, *arguments, env=None, cwd=None, before=None, program=_as_nvfp4_rl):
        self.arguments = list(map(str, arguments))
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        setting = (self._output.name, env or {}, cwd, before)
        self.process = _CONTEXT.Process(target=_main, args=(program, self.arguments, *setting))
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


def python(*arguments, ranks=1, check=True):
    """Run `-m MODULE ...` or `-c TEXT ...`, and return the first rank's result."""
    if ranks == 1:
        return Command(*arguments, program=_as_python).finish(check)
    return finish_ranks(_start(ranks, arguments, program=_as_python), check)[0]


def start_ranks(ranks, folder, *settings, recipe=TINY, **options):
    return _start(ranks, ("train", recipe, f"output_dir={folder}", *settings), **options)


def finish_ranks(commands, check=True):
    try:
        return [command.finish(check) for command in commands]
    finally:
        for command in commands:
            command.process.kill()


def _start(ranks, arguments, **options):
    """Start them as on nodes of their own: nothing ends one because another has ended."""
    port = reserved_port()
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    commands = [Command(*arguments, env=meeting | {"RANK": str(rank)}, **options) for rank in range(ranks)]
    weakref.finalize(commands[0], port.close)
    return commands


def _main(program, arguments, output, env, cwd, before):
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.update(env)
    os.chdir(cwd or ".")
    if before:
        before()
    program(arguments)
