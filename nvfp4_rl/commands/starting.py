"""What a process does before its job: load the recipe, check it against this machine, and set up messages."""

import errno
import logging
import os
import sys
from typing import TYPE_CHECKING

from nvfp4_rl.errors import SettingError, UserError
from nvfp4_rl.patches import cpu_without_fused, without_fla

if TYPE_CHECKING:
    from nvfp4_rl.config.recipe import Recipe
    from nvfp4_rl.config.uses import Use
    from nvfp4_rl.families.spec import ModelSpec

_FOR_THE_JOB_ALONE = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")  # a container's would break the launcher's sbatch
_NO_ROOM = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "the disk is full")
_NO_ROOM[errno.EFBIG] = "a file has reached the limit of `ulimit -f` or of the file system"

logger = logging.getLogger(__name__)


def log_to_terminal() -> None:
    """Set up logging. All ranks know the same figures, so only the first one prints them."""
    package = logging.getLogger("nvfp4_rl")
    package.handlers = [logging.StreamHandler()]
    package.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def explained(error: Exception, recipe: "Recipe | None") -> Exception:
    """Return the error in the user's terms, where there are any. The recipe knows the file and line of a key."""
    if recipe and isinstance(error, SettingError):
        return recipe.error(error.key, error.problem)
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return UserError(f"{_NO_ROOM[error.errno]}: {error}. Earlier checkpoints are intact.")
    if isinstance(error, MemoryError):
        return UserError("this process has run out of the host's memory.")
    return error


def entered(recipe: "Recipe") -> "Recipe":
    """Set the job's environment variables, and return the recipe with what earlier runs decide.

    The libraries read their variables when they are imported, so this comes first.
    """
    # Memory goes back and forth between sampler and trainer, and fixed segments would strand gigabytes of it.
    if "PYTORCH_ALLOC_CONF" not in os.environ | recipe.launch.env:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if recipe.rollout.expert_parallel > 1:  # NCCL cannot register such segments for the collectives in a graph
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    os.environ.update({name: value for name, value in recipe.launch.env.items() if name not in _FOR_THE_JOB_ALONE})
    sys.path[:0] = filter(None, recipe.launch.env.get("PYTHONPATH", "").split(os.pathsep))
    if recipe.launch.slurm.ssh:  # its files are on the cluster
        return recipe
    from nvfp4_rl.jobs.planning import with_earlier_runs

    return with_earlier_runs(recipe)


def on_this_rank(recipe: "Recipe", use: "Use") -> tuple["Recipe", "ModelSpec", str]:
    """Return the checked recipe, its model and the device type. The ranks that really run replace those in `launch`."""
    from nvfp4_rl.commands.machine import check_disk, check_machine, device_type
    from nvfp4_rl.config.paths import hub_inputs
    from nvfp4_rl.jobs.checks import check_has_problems, check_recipe, check_without_a_model
    from nvfp4_rl.jobs.planning import (
        as_one_sampler,
        model_spec,
        with_settled_date,
        with_settled_layout,
        within_positions,
    )

    training = use == "train"
    size = int(os.environ.get("WORLD_SIZE", 1))
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if size == 1 and recipe.launch.world_size > 1:
        mismatch = f"asks for {recipe.launch.world_size} ranks, and this is a single process."
        if training:
            raise recipe.error("launch.processes", f"{mismatch} Use nemo-run launch or torchrun.")
        logger.info(f"The recipe {mismatch} It takes the whole model. To use several ranks, run it under torchrun.")
        recipe = as_one_sampler(recipe)
    recipe = recipe.replaced({"launch.nodes": size // processes, "launch.processes": processes})
    if use in ("eval", "sensitivity"):
        check_has_problems(recipe)
    check_without_a_model(recipe, training)
    if (device := device_type(recipe)) == "cpu":
        cpu_without_fused.apply()
    if hub_inputs(recipe):
        from nvfp4_rl.jobs.inputs import with_commits

        recipe = with_commits(recipe)
    if use == "serve":
        recipe = within_positions(recipe, model_spec(recipe))
    spec = check_recipe(recipe, takes_exports=use in ("eval", "serve"))
    recipe = with_settled_date(with_settled_layout(recipe, spec))
    check_machine(recipe, spec, training)
    if training:
        check_disk(recipe, spec)
    import_megatron_quietly()
    return recipe, spec, device


def train_here(recipe: "Recipe") -> bool:
    """Run the built-in loop as one rank. Return whether it reached its end, rather than being stopped by a signal."""
    recipe, spec, device_type = on_this_rank(recipe, "train")
    from nvfp4_rl.jobs.rl import reinforce
    from nvfp4_rl.jobs.session import train

    return train(recipe, spec, device_type, reinforce)


def import_megatron_quietly() -> None:
    """Import Megatron without its warnings, before a job's modules import it with them."""
    import nvfp4_rl.distributed  # noqa: F401

    without_fla.apply()
