"""Running a recipe as a NeMo-Run experiment.

NeMo-Run reports success whatever the job does, and its own wait cannot be interrupted cleanly. So `local.py` and
`slurm.py` watch the job's state and its log.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nemo_run

from nvfp4_rl.config.launch import Launch
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.secrets import masked
from nvfp4_rl.launch import local, scripts, slurm
from nvfp4_rl.launch.executors import executor


def describe(recipe: Recipe) -> str:
    """Return the scripts that would run, fit to be shown to others."""
    launch = Launch.model_validate(masked(recipe.model_dump(mode="json"))["launch"])
    return script_files(recipe.replaced({"launch": launch}), scripts.text_to_show(recipe))


def script_files(recipe: Recipe, text: str | None = None) -> str:
    """`text` stands in for the recipe's own."""
    on_slurm = recipe.launch.executor == "slurm"
    script = scripts.slurm_node(recipe, text) if on_slurm else scripts.local_job(recipe, local.new_log(recipe), text)
    with tempfile.TemporaryDirectory() as folder, _experiment(recipe, script, folder) as experiment:
        experiment.dryrun(log=False, delete_exp_dir=False)
        files = sorted(Path(folder).rglob("*.sh"), key=lambda path: len(path.parts))
        return "\n".join(f"# ---- {path.name}\n{path.read_text().strip()}\n" for path in files)


def run(recipe: Recipe) -> int:
    """Return an exit status."""
    if recipe.launch.executor == "slurm":
        with _experiment(recipe, scripts.slurm_node(recipe)) as experiment:
            return slurm.run(experiment, recipe)
    log = local.new_log(recipe)
    log.parent.mkdir(exist_ok=True)
    with _experiment(recipe, scripts.local_job(recipe, log)) as experiment:
        return local.run(experiment, log)


@contextmanager
def _experiment(recipe: Recipe, script: str, folder: str | None = None) -> Iterator[Any]:
    options = {"clean_mode": True, "enable_goodbye_message": False, "skip_status_at_exit": True}
    with nemo_run.Experiment("nvfp4-rl", log_level="ERROR", base_dir=folder, **options) as experiment:
        experiment.add(nemo_run.Script(inline=script), executor=executor(recipe), name="train")
        yield experiment
