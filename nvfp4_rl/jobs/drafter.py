"""Which block drafter a job has: the one that its run has trained, else the one that it names, else a new one."""

from pathlib import Path

from nvfp4_rl.checkpoint.saved import Saved, latest
from nvfp4_rl.config.paths import DRAFTER, hub_inputs
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError, blaming
from nvfp4_rl.families.block_drafter import DrafterSpec, describe_drafter, describe_new_drafter, new_drafter_config
from nvfp4_rl.families.json_files import read_object
from nvfp4_rl.families.loading import hub_download
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weights import stage_of_each_layer
from nvfp4_rl.jobs.planning import recipe_of


def drafter_spec(recipe: Recipe, policy: ModelSpec) -> DrafterSpec | None:
    """Return None under any other method. Downloads a config at most."""
    settings = recipe.rollout.speculation
    if settings.method != "drafter":
        return None
    with blaming(DRAFTER):
        if folder := drafter_folder(recipe, with_weights=False):
            if not (config := read_object(folder / "config.json")):
                raise UserError(f"{folder} has no config.json.")
            return describe_drafter(config, policy)
        config = new_drafter_config(policy, recipe.model.path, _last_stage(recipe, policy), settings.max_drafts)
        return describe_new_drafter(config, policy)


def check_drafter_trains(recipe: Recipe, policy: ModelSpec, drafter: DrafterSpec) -> None:
    if recipe.trainer.spec == "transformer_engine":
        problem = "the drafter learns from hidden states, which only trainer.spec=nvfp4_rl hands out."
        raise recipe.error("rollout.speculation.method", problem)
    if (tap := min(drafter.taps)) < (first := _last_stage(recipe, policy)):
        problem = f"the drafter reads the input of layer {tap}. It trains on the last stage, which begins at {first}."
        raise recipe.error("parallel.pipeline", f"{problem} Use fewer stages, or a drafter that starts from nothing.")


def run_with_this_drafter(recipe: Recipe) -> Saved | None:
    """Return the run's newest checkpoint, if it has a drafter that began as the recipe's does."""
    saved = latest(Path(recipe.output_dir, "checkpoints"))
    goes_on = saved and saved.files(saved.drafter) and recipe_of(saved).value(DRAFTER) == recipe.value(DRAFTER)
    return saved if goes_on else None


def drafter_folder(recipe: Recipe, with_weights: bool = True) -> Path | None:
    """Return None for one that starts from nothing."""
    if saved := run_with_this_drafter(recipe):
        return saved.drafter
    settings = recipe.rollout.speculation
    if settings.drafter is None:
        return None
    if DRAFTER not in hub_inputs(recipe):
        return Path(settings.drafter)
    files = ["*.json", "model*.safetensors"] if with_weights else ["config.json"]
    return hub_download(settings.drafter, settings.drafter_revision, files)


def _last_stage(recipe: Recipe, policy: ModelSpec) -> int:
    """Return its first layer."""
    stages = recipe.parallel.pipeline
    return stage_of_each_layer(len(policy.layers), stages, recipe.megatron).index(stages - 1)
