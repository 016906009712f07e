"""Where a job finds its model's head for multi-token prediction. Each sampler reads it from there by itself."""

from pathlib import Path

from nvfp4_rl.checkpoint.carried import check_head, copy_carried, may_carry, open_carried
from nvfp4_rl.checkpoint.saved import latest_of, latest_of_any_stage
from nvfp4_rl.checkpoint.stages import PRETRAINING
from nvfp4_rl.config.paths import hub_inputs
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.drafters.mtp import Mtp, random_weights
from nvfp4_rl.families.mtp import layer_counts, names_a_head
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.inputs import model_folder
from nvfp4_rl.jobs.planning import cache_tokens
from nvfp4_rl.model.language_model import LanguageModel


def check_mtp(recipe: Recipe, spec: ModelSpec, may_download: bool = False) -> None:
    """Refuse a model without a head. A config without its weights, which is all that `plan` needs, is believed."""
    if not names_a_head(spec):
        zero = [key for key in layer_counts(spec) if spec.text_config.get(key) == 0]
        cause = f"this model's {zero[0]} is 0" if zero else f"{spec.family} has none"
        problem = f"mtp needs a head for multi-token prediction, and {cause}. Choose another method."
        raise recipe.error("rollout.speculation.method", problem)
    if "model.path" in hub_inputs(recipe) and not (may_download or _checkpoint_with_weights(recipe, spec)):
        return
    folder = head_folder(recipe, spec)
    if folder and any(file.suffix in (".safetensors", ".distcp") for file in folder.glob("*")):
        check_head(folder, spec)


def head_folder(recipe: Recipe, spec: ModelSpec) -> Path | None:
    """Return the weights that the head lies with, or None if the model began at random."""
    if recipe.model.path is None:
        return None
    return _checkpoint_with_weights(recipe, spec) or model_folder(recipe)


def mtp_drafter(recipe: Recipe, folder: Path | None, policy: LanguageModel) -> Mtp:
    """Without a folder the head is random."""
    if folder is None:
        return Mtp(policy, cache_tokens(recipe), random_weights(policy.blueprint, recipe.seed))
    with open_carried(folder, policy.blueprint.spec) as carried:
        carried.check_head()
        return Mtp(policy, cache_tokens(recipe), carried.fill)


def keep_carried(recipe: Recipe, spec: ModelSpec) -> Path | None:
    """Return the copy that a stage's checkpoints are to link to, whatever the method. One rank calls this."""
    folder = head_folder(recipe, spec) if may_carry(spec) else None
    return copy_carried(folder, spec, Path(recipe.output_dir)) if folder else None


def _checkpoint_with_weights(recipe: Recipe, spec: ModelSpec) -> Path | None:
    """Return the run's newest whole weights, if it has any. An adapter's checkpoints leave the head with the base."""
    if spec.quantized_as:  # only `eval` takes an export, and measures that
        return None
    run = Path(recipe.output_dir)
    saved = latest_of(PRETRAINING, run) if recipe.lora.rank else latest_of_any_stage(run)
    return saved.weights if saved else None
