"""Training runs as processes of their own, with one thread for each rank."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nvfp4_rl.report.runs import Run


def train(recipe: str, folder: Path, settings: Sequence[str], ranks: int = 1) -> Run:
    """Run to the end, or go on from what `folder` holds."""
    torchrun = ["-m", "nvfp4_rl.launch.torchrun", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
    python(*torchrun, "-m", "nvfp4_rl", "train", recipe, f"output_dir={folder}", *settings)
    print(f"Finished {folder}", file=sys.stderr)
    return Run.read(folder)


def python(*arguments: str) -> str:
    """Return what it prints."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr[-2000:]}")
    return result.stdout
