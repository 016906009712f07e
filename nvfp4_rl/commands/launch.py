"""`nemo-run launch`: check, then hand the job to NeMo-Run."""

from nvfp4_rl.commands.checks import check_recipe, check_settings
from nvfp4_rl.commands.machine import check_machine, check_submission
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.run_folder import exclusive, resumable


def launch(recipe: Recipe, dry_run: bool) -> int:
    settings = recipe.launch
    if settings.executor == "local" and settings.nodes > 1:
        raise recipe.error("launch.nodes", "the local executor has one node. Set launch.nodes=1, or use slurm.")
    files_are_here = settings.slurm.ssh is None
    if not files_are_here and not recipe.output_dir.startswith(("/", "~")):
        raise recipe.error("output_dir", "with launch.slurm.ssh, give an absolute path on the cluster.")
    check_settings(recipe)
    model = check_recipe(recipe) if files_are_here else None
    if not dry_run:
        if settings.executor == "slurm":
            check_submission(recipe, model)
        elif model is None:
            raise recipe.error("launch.slurm.ssh", "needs launch.executor=slurm. To run here, set it to null.")
        else:
            check_machine(recipe, model)
        if files_are_here:
            with exclusive(recipe):
                resumable(recipe)

    from nvfp4_rl.launch import experiment  # slow: it imports NeMo-Run

    if dry_run:
        print(experiment.describe(recipe))
        return 0
    return experiment.run(recipe)
