"""A job whose terminal closes."""

import fcntl
import os
import signal
import termios
from functools import partial

from tests import forked
from tests.processes import TINY, records, wait_until


def on_terminal(name):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    os.setsid()
    terminal = os.open(name, os.O_RDWR)
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for stream in (1, 2):
        os.dup2(terminal, stream)


def under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def started(folder, before):
    job = forked.Command("train", TINY, f"output_dir={folder}", "steps=100000", "checkpoint.every=0", before=before)
    wait_until(lambda: not job.process.is_alive() or ((folder / "metrics.jsonl").exists() and records(folder)))
    return job


def test_it_saves_and_stops(tmp_path):
    window, terminal = os.openpty()
    job = started(tmp_path, partial(on_terminal, os.ttyname(terminal)))
    os.close(window)
    os.close(terminal)
    assert job.finish(check=False).returncode == 130
    assert (tmp_path / f"checkpoints/step_{records(tmp_path)[-1]['step']:08}").is_dir()


def test_under_nohup_it_goes_on(tmp_path):
    job = started(tmp_path, under_nohup)
    os.kill(job.process.pid, signal.SIGHUP)
    steps = len(records(tmp_path))
    wait_until(lambda: len(records(tmp_path)) > steps + 2 or not job.process.is_alive())
    job.process.kill()
    assert job.finish(check=False).returncode == -signal.SIGKILL
