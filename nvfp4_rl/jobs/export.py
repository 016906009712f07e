"""`export`: a run's newest weights, for serving."""

import shlex
import shutil
from functools import partial
from pathlib import Path

from nvfp4_rl.checkpoint import export_formats, peft, speculators
from nvfp4_rl.checkpoint.adapters import read_factors
from nvfp4_rl.checkpoint.export import exporting, write_model
from nvfp4_rl.checkpoint.input_profiles import stored_input_profiles
from nvfp4_rl.checkpoint.megatron import is_megatron_checkpoint
from nvfp4_rl.checkpoint.policy import check_base, merging_reader, plain_reader
from nvfp4_rl.checkpoint.run_folder import recorded_recipe
from nvfp4_rl.checkpoint.saved import Saved, checkpoint_at
from nvfp4_rl.checkpoint.serving import WITHOUT_AN_ENGINE, dense_serving_advice, serving_advice
from nvfp4_rl.config.paths import hub_inputs
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.adapters import Factors
from nvfp4_rl.families.loading import load_spec
from nvfp4_rl.families.registry import describe
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.inputs import base_folder
from nvfp4_rl.jobs.planning import precision_plans, recipe_of
from nvfp4_rl.jobs.resuming import check_same_model

_UNQUANTIZED = " These are the weights before quantization, not quite the policy that was trained."
_FP8_CACHE = " It was trained with an FP8 cache, which no engine rounds in the same way. Serve it with a BF16 one."


def export(run: Path, target: Path, layout: str, base: Path | None = None) -> str:
    """Return what to tell the user. `run` is an `output_dir`, or one checkpoint in it."""
    saved = checkpoint_at(run)
    if layout == "speculators":
        return _export_drafter(saved, target)
    recipe = recipe_of(saved)
    spec = describe(saved.model_config())
    plans = precision_plans(recipe, spec)
    stage = saved.stage
    adapters = plans.adapters if saved.has_adapter else {}
    if base and not adapters:
        raise UserError(f"--base names an adapter's base, and {saved.folder} holds whole weights.")
    done = f"Wrote step {saved.step}{f' of {stage.title}' if stage else ''} to {target}."
    plan = plans.stages[stage.key] if stage else plans.sampler
    note = _UNQUANTIZED if plan.quantized else ""
    done += _FP8_CACHE if plan.precision.cache == "fp8" else ""
    if adapters:
        base = _base_of(saved, recipe, base)

    if layout == "peft":
        return done + _export_adapter(saved, recipe, spec, adapters, base, target) + note
    if layout != "bf16":
        export_formats.check_expressible(plans.sampler, spec, layout)
        if stage and plans.sampler.searched and not stored_input_profiles(saved.weights):
            raise UserError(
                f"the scale search needs profiles of the experts' inputs, and {saved.folder} was saved before the run "
                "measured them. Export a later checkpoint of the run, or use --format bf16."
            )
        note = "\n" + _advice(layout, plans.sampler.precision, spec, target)
    if adapters and base is None:
        raise UserError("this run's base is random, and no folder holds it, so there is nothing to merge into.")
    reader = merging_reader(saved, adapters, base, spec) if base else plain_reader(saved.weights, spec)
    with exporting(saved, target) as folder, reader as read:
        write_model(saved, folder, read, spec, plans.sampler, layout, base)
    can_be_measured = recipe.data.path or recipe.data.eval_path
    return done + note + (f"\nTo check the files: {_check_command(saved, recipe, target)}" if can_be_measured else "")


def _advice(layout: str, precision: Precision, spec: ModelSpec, target: Path) -> str:
    if remark := WITHOUT_AN_ENGINE.get(spec.family):
        return f"`nvfp4-rl serve` runs these files. {remark}"
    if spec.moe:
        return serving_advice(layout, precision, spec.family, target)
    return dense_serving_advice(precision, target, export_formats.transformers_reads(layout, spec))


def _export_drafter(saved: Saved, target: Path) -> str:
    if not (files := speculators.drafter_files(saved)):
        raise UserError(f"{saved.folder} has no drafter. A run trains one with rollout.speculation.method=drafter.")
    saved.verify(files)
    with exporting(saved, target) as folder:
        for name in files:
            shutil.copyfile(saved.folder / name, folder / Path(name).name)
    return f"Wrote the drafter of step {saved.step} to {target}. Serve it with an export of the same step's policy."


def _base_of(saved: Saved, recipe: Recipe, given: Path | None) -> Path | None:
    """None is a random base."""
    if given and not given.is_dir():
        raise UserError(f"--base: {given} is no folder.")
    folder = given or base_folder(recipe, saved)
    if folder and not folder.is_dir():
        raise UserError(f"the adapter's base was in {folder}, which is gone. Name its folder with --base.")
    return folder


def _export_adapter(
    saved: Saved, recipe: Recipe, spec: ModelSpec, adapters: dict[str, Factors], base: Path | None, target: Path
) -> str:
    """Return what to add to the message."""
    peft.check_expressible(spec, adapters)
    name = _name_of_base(recipe, base)
    if base and name:  # PEFT takes the base's config too, where the other formats have the run's
        check_same_model(saved, recipe, load_spec(recipe.model.model_copy(update={"path": str(base.absolute())}), {}))
    revision = recipe.model.revision if name == recipe.model.path else None
    with exporting(saved, target) as folder:
        if base:
            check_base(saved, base, spec)
        peft.write_peft(partial(read_factors, saved.weights), folder, spec, adapters, recipe.lora, name, revision)
    if name is None:
        return " PEFT cannot load its base, so the files name no model to load it onto."
    return f" Give its base the run's model.config: {', '.join(recipe.model.config)}." if recipe.model.config else ""


def _name_of_base(recipe: Recipe, base: Path | None) -> str | None:
    """A hub model keeps its name wherever its files lie, since those are known to hold the same weights."""
    if base is None or is_megatron_checkpoint(base):
        return None
    is_from_the_hub = "model.path" in hub_inputs(recipe) and not recipe.pretrain.steps
    return recipe.model.path if is_from_the_hub else str(base.absolute())


def _check_command(saved: Saved, recipe: Recipe, target: Path) -> str:
    """An export is a whole model, so the recipe's keys that describe another one are taken back."""
    file = recorded_recipe(saved.run)
    target = target.resolve()
    withdrawn = {"model.revision": "null", "model.config": "null", "lora.rank": "0", "lora.alpha": "null"}
    settings = [f"{key}={value}" for key, value in withdrawn.items() if recipe.value(key)]
    arguments = [str(file) if file.exists() else "RECIPE", f"model.path={target}", f"output_dir={target}-check"]
    return shlex.join(["nvfp4-rl", "eval", *arguments, *settings])
