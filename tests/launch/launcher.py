"""`nemo-run launch` as a real process."""

import subprocess
import sys
from pathlib import Path

from tests.processes import HANG_SECONDS, wait_until

LAUNCH = [str(Path(sys.executable).with_name("nemo-run")), "launch"]


class Launcher:
    def __init__(self, arguments, place):
        self._log = place["cwd"] / "launcher.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*LAUNCH, *arguments], stdout=log, stderr=log, **place)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output

    def end_with(self, number):
        self.process.send_signal(number)
        return self.process.wait(HANG_SECONDS)
