"""Keeping a report current while its runs go on."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nvfp4_rl.report.files import write_whole
from nvfp4_rl.report.page import render

_SECONDS = 10


def follow(runs: Sequence[Path], page: Path) -> None:
    """Write the page again whenever a log has changed, until an interrupt. An open page reloads itself."""
    shown = None
    with suppress(KeyboardInterrupt):
        while True:
            now = [(log, log.stat().st_mtime_ns) for run in runs for log in sorted(run.glob("*.jsonl"))]
            if now != shown:
                write_whole(page, render(runs, reload_seconds=_SECONDS))
                if shown is None:
                    print(f"Wrote {page}, and keeping it current until Ctrl-C.", flush=True)
                shown = now
            time.sleep(_SECONDS / 2)
