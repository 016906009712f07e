"""The questions that SFT teaches. A run lists them, so that no later job takes one for new."""

import os
from collections.abc import Iterator, Set
from pathlib import Path

from nvfp4_rl.checkpoint.run_folder import TAUGHT
from nvfp4_rl.checkpoint.saved import Saved, latest_of
from nvfp4_rl.checkpoint.stages import SFT
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.report.files import write_whole


def record_taught(run: Path, questions: Set[str]) -> None:
    """Call when SFT starts or goes on. A branch may have other data, and its weights have met the old data too."""
    write_whole(run / TAUGHT, "".join(f"{question}\n" for question in sorted(_taught_in(run) | questions)))


def taught_by_run(recipe: Recipe) -> Iterator[tuple[Path, set[str]]]:
    """Yield those of the recipe's run, and of each run that its weights descend from, if this user can read it."""
    runs = [Path(recipe.output_dir)]
    path = recipe.model.path
    while path and os.access(path, os.R_OK) and (start := Saved.that_holds(Path(path))) and start.run not in runs:
        runs.append(start.run)
        path = start.state["recipe"]["model"]["path"]
    return ((run, questions) for run in runs if (questions := _taught_in(run)))


def _taught_in(run: Path) -> set[str]:
    """Without a checkpoint of SFT, a list is that of a try which left no weights."""
    file = run / TAUGHT
    return set(file.read_text().split()) if os.access(file, os.R_OK) and latest_of(SFT, run) else set()
