"""`examples/grpo.py` against the built-in loop, on the quickstart's task and from the same pretrained weights."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.jobs import train
from benchmarks.tables import Row, print_table

_EXAMPLE = Path(__file__).parent.parent / "examples/grpo.py"
_SEEDS = range(1, 6)


def _own_loop(folder: Path, settings: Sequence[str]) -> tuple[float, float]:
    """Return its seconds from the first evaluation's end to the last step's, and its last accuracy."""
    command = [sys.executable, "-u", str(_EXAMPLE), "quickstart.yaml", f"output_dir={folder}", *settings]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout or ()]
    if process.returncode:
        sys.exit(f"{_EXAMPLE} failed.")
    (start, _), *_, (end, _), (_, last) = lines
    return end - start, float(re.findall(r"\d\.\d+", last)[0])


def _built_in(folder: Path, settings: Sequence[str], ranks: int) -> tuple[float, float]:
    """Its seconds leave out its logs."""
    run = train("quickstart.yaml", folder, settings, ranks)
    return sum(step["seconds"] for step in run.steps), run.evaluations[-1]["accuracy"]


def _rows(folder: Path) -> Iterator[Row]:
    train("quickstart.yaml", folder / "start", ["steps=0", "data.path=null", "launch.device=cpu"])
    shared = [f"model.path={folder}/start", "pretrain.steps=0", "launch.device=cpu"]
    for ranks in (1, 2):
        built_in, own = [], []
        for seed in _SEEDS:  # in turn, since a shared machine's speed drifts
            settings = [*shared, f"seed={seed}", f"launch.processes={ranks}"]
            built_in.append(_built_in(folder / f"built-in {ranks} {seed}", settings, ranks))
            own.append(_own_loop(folder / f"own {ranks} {seed}", settings))
        (their_seconds, their_accuracies), (seconds, accuracies) = zip(*built_in, strict=True), zip(*own, strict=True)
        speeds = [theirs / ours for theirs, ours in zip(their_seconds, seconds, strict=True)]
        yield {
            "ranks": ranks,
            "built-in, s": fmean(their_seconds),
            "own loop, s": fmean(seconds),
            "speed": sum(their_seconds) / sum(seconds),
            "by seed": f"{min(speeds):.2f} to {max(speeds):.2f}",
            "built-in accuracy": fmean(their_accuracies),
            "own loop's": fmean(accuracies),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table("own loop", _rows(Path(scratch)))
