"""`nemo-run launch`: check, then hand the job to NeMo-Run."""

import shutil
import sys
from datetime import timedelta
from pathlib import Path

from nvfp4_rl.checkpoint.run_folder import RECIPE, recipe_file
from nvfp4_rl.checkpoint.stages import STAGES
from nvfp4_rl.commands.machine import check_disk, check_machine
from nvfp4_rl.commands.submission import check_submission, fetched
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import Outage
from nvfp4_rl.jobs.checks import check_has_work, check_recipe, check_settings
from nvfp4_rl.jobs.planning import with_settled_layout
from nvfp4_rl.jobs.records import hold_folder
from nvfp4_rl.jobs.resuming import resumable
from nvfp4_rl.launch.mounts import host_output_dir
from nvfp4_rl.report.run_log import read_records


def launch(recipe: Recipe, dry_run: bool) -> int:
    settings = recipe.launch
    if settings.executor == "local" and settings.nodes > 1:
        raise recipe.error("launch.nodes", "the local executor has one node. Set launch.nodes=1, or use slurm.")
    check_settings(recipe)
    check_has_work(recipe)
    if settings.slurm.ssh is None:
        recipe = _prepared(recipe, dry_run)
    elif not recipe.output_dir.startswith(("/", "~")):
        raise recipe.error("output_dir", "with launch.slurm.ssh, give an absolute path on the cluster.")
    elif settings.executor != "slurm":
        raise recipe.error("launch.slurm.ssh", "needs launch.executor=slurm. To run here, set it to null.")
    else:
        if not dry_run:
            check_submission(recipe, spec=None)
        recipe = recipe.replaced({"launch.timeout_minutes": settings.timeout // timedelta(minutes=1)})

    from nvfp4_rl.launch import experiment  # slow: it imports NeMo-Run

    if dry_run:
        print(experiment.describe(recipe), flush=True)
        print(
            "The dry run found no error. Above are its notes, and the job that a launch would start.", file=sys.stderr
        )
        return 0
    status = experiment.run(recipe)
    if status == 0 and settings.slurm.ssh is None:
        _check_finished(recipe)
    return status


def _check_finished(recipe: Recipe) -> None:
    """Refuse an exit before the job's last act. Nothing in a process can catch an `os._exit(0)`."""
    run = host_output_dir(recipe)
    if recipe.only_has_stages:
        is_done = (run / [stage for stage in STAGES if stage.key in recipe.stages][-1].result).exists()
    else:
        is_done = any(evaluation["step"] >= recipe.steps for evaluation in read_records(run / "eval.jsonl")[-1:])
    if not is_done:
        raise Outage("the job exited with status 0 before the run was done.")


def _prepared(recipe: Recipe, dry_run: bool) -> Recipe:
    """Check a job whose files are here, and decide what the recipe leaves open."""
    spec = check_recipe(recipe)
    on_slurm = recipe.launch.executor == "slurm"
    if not dry_run and on_slurm:
        check_submission(recipe, spec)
    elif not dry_run:
        check_machine(recipe, spec)
    # A container may know the folder by another name.
    here = with_settled_layout(recipe.replaced({"output_dir": str(host_output_dir(recipe))}), spec)
    if dry_run:
        from nvfp4_rl.jobs.dry_run import check_data  # slow: it imports transformers

        check_data(here, spec)
    else:
        check_disk(here, spec)
        with hold_folder(here):
            resumable(here)
            if on_slurm:
                here = fetched(here)
            if (file := recipe_file(Path(here.output_dir), here.files)).name != RECIPE and not file.exists():
                shutil.copy(Path(here.output_dir, RECIPE), file)  # the job cannot know which files this one read
    return here.replaced({"output_dir": recipe.output_dir})
