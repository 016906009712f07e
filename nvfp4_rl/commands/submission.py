"""What is done on the login node before a Slurm job waits in the queue."""

import logging
import shutil
from pathlib import Path

from nvfp4_rl.commands import machine
from nvfp4_rl.commands.gpus import planned_card
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.paths import hub_inputs, local_inputs
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.checks import check_recipe
from nvfp4_rl.jobs.memory import estimate_memory
from nvfp4_rl.jobs.resuming import resumable
from nvfp4_rl.launch.mounts import on_host
from nvfp4_rl.patches import cpu_without_fused

_EARLY_SIGNAL_SECONDS = 60  # Slurm may send a signal this much sooner than it was asked to

logger = logging.getLogger(__name__)


def check_submission(recipe: Recipe, spec: ModelSpec | None) -> None:
    """Refuse a job that cannot be submitted to Slurm.

    There is no `spec` if the recipe's files are at the other end of a tunnel.
    """
    slurm = recipe.launch.slurm
    if slurm.ssh is None and shutil.which("sbatch") is None:
        needs = f"{machine.needs(recipe, estimate_memory(recipe, spec).peak)}, through Slurm. " if spec else ""
        has = f"This machine has no sbatch, and {machine.gpus_here()}."
        raise recipe.error("launch.executor", f"{needs}{has} {machine.smaller_jobs(recipe)}")
    if slurm.account is None:
        raise recipe.error("launch.slurm.account", "Slurm needs an account. Fill in a site profile: see docs/slurm.md.")
    for key, texts in {"container": [slurm.container or ""], "mounts": slurm.mounts}.items():
        for text in texts:
            if text.startswith("$") or (key == "mounts" and text.startswith("~")):
                raise recipe.error(f"launch.slurm.{key}", f"no shell expands '{text}'. Write the path out.")
    if on_host(Path(recipe.output_dir), slurm) is None:
        problem = f"{recipe.output_dir} is under none of launch.slurm.mounts, so it would vanish with the container."
        raise recipe.error("output_dir", problem)
    if 0 < slurm.time_limit.total_seconds() <= slurm.save_seconds + _EARLY_SIGNAL_SECONDS:
        logger.warning(
            f"launch.slurm.time, {slurm.time}, leaves no time before the signal to save, which comes "
            f"launch.slurm.save_seconds={slurm.save_seconds} early. Raise the one or lower the other."
        )
    if spec is None:
        if names := ", ".join(hub_inputs(recipe).values()):
            logger.warning(f"Through SSH nothing is fetched beforehand, so the compute nodes will download {names}.")
        return
    for key, path in local_inputs(recipe).items():
        if on_host(path, slurm) is None:
            # It may be in the image, as the shipped recipes' files are.
            logger.warning(f"{key}: {path} is under none of launch.slurm.mounts, so the image must have it.")
    if recipe.launch.device == "cuda":
        machine.check_gpu_shapes(recipe, spec)
        if (peak := estimate_memory(recipe, spec).peak) > (card := planned_card(recipe)):
            logger.warning(
                f"Memory may run out: {machine.needs(recipe, peak)}, and launch.gpu_memory is {card / GIB:.0f}. "
                f"{machine.how_to_fit(recipe, spec, card)}"
            )


def fetched(recipe: Recipe) -> Recipe:
    """Download and check the job's inputs. Return a recipe with which it finds them without the network."""
    if hub_inputs(recipe):
        recipe = _with_hub_cache(recipe)
    cpu_without_fused.apply()
    from nvfp4_rl.jobs.inputs import fetch_and_check, with_commits  # slow: it imports torch
    from nvfp4_rl.jobs.mtp import check_mtp

    logger.info("Fetching and checking the model and the data")
    recipe = with_commits(recipe)
    spec = check_recipe(recipe)
    fetch_and_check(recipe, spec, resumable(recipe))
    if recipe.rollout.speculation.method == "mtp":
        check_mtp(recipe, spec, may_download=True)
    return recipe


def _with_hub_cache(recipe: Recipe) -> Recipe:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE).resolve()
    slurm = recipe.launch.slurm
    if on_host(cache, slurm) != cache:
        raise recipe.error(
            "launch.slurm.mounts",
            f"the job reads {', '.join(hub_inputs(recipe).values())} from the hub's cache, {cache}. Mount that at "
            "the same path, or set launch.env.HF_HOME to a folder that is.",
        )
    return recipe.replaced({"launch.env.HF_HUB_CACHE": str(cache)})
