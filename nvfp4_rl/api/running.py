"""`nvfp4_rl.run`."""

import sys
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nvfp4_rl.api.jobs import Function, Job
from nvfp4_rl.checkpoint.saved import latest_of_any_stage
from nvfp4_rl.errors import Outage
from nvfp4_rl.report.run_log import read_records


@dataclass(frozen=True)
class Result:
    """A finished run: its folder, its newest checkpoint, and the lines of `metrics.jsonl` and `eval.jsonl`."""

    output_dir: Path
    checkpoint: Path | None
    metrics: list[dict[str, Any]] = field(repr=False)
    evaluations: list[dict[str, Any]] = field(repr=False)


def run(recipe: str | Path, *settings: str, **functions: Function) -> Result:
    """Train as `nvfp4-rl train` does, on `launch.processes` ranks. An interrupt saves, and calling again resumes.

    Args:
        recipe: a YAML file.
        settings: such as "steps=10".
        functions: `reward`, `environment`, `problems`, `loss` or `advantage`, in place of the recipe's.

    Raises:
        UserError: for what the command would show as an error.
    """
    job = Job.of(recipe, settings, functions, is_for_own_loop=False)
    with closing(job.ranks()) as ranks:
        try:
            is_done = all(ranks.ask(job.start))
        except KeyboardInterrupt:
            print("Stopping after the update that is under way. Interrupt again to kill the job.", file=sys.stderr)
            raise
    if not is_done:
        raise Outage("a signal has stopped the job. All completed steps are saved.")
    folder = Path(job.recipe.output_dir)
    saved = latest_of_any_stage(folder)
    logs = (read_records(folder / f"{name}.jsonl") for name in ("metrics", "eval"))
    return Result(folder, saved.folder if saved else None, *logs)
