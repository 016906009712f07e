"""`export`: a run's newest weights, for serving."""

from pathlib import Path

from nvfp4_rl.checkpoint import export_formats, peft
from nvfp4_rl.checkpoint.export import exporting, write_model
from nvfp4_rl.checkpoint.policy import merging_reader, plain_reader
from nvfp4_rl.checkpoint.saved import Saved, latest
from nvfp4_rl.checkpoint.serving import serving_advice
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.registry import describe
from nvfp4_rl.jobs.inputs import base_folder
from nvfp4_rl.jobs.planning import precision_plans, recipe_of


def export(run: Path, target: Path, layout: str, base: Path | None = None) -> str:
    """Return what to tell the user. `run` is an `output_dir`, or one checkpoint in it."""
    saved = Saved.read(run) if (run / "training").is_dir() else latest(run / "checkpoints")
    if saved is None:
        raise UserError(f"{run} has no checkpoint. Give the output_dir of a run.")
    recipe = recipe_of(saved)
    spec = describe(saved.model_config())
    plans = precision_plans(recipe, spec)
    plan = plans.sampler
    if base and (layout == "peft" or not plans.adapters):
        raise UserError("--base is for merging an adapter into its base, and this export merges none.")
    done = f"Wrote step {saved.step} to {target}."
    unquantized = " These are the weights before quantization, not quite the policy that was trained."

    if layout == "peft":
        peft.check_expressible(spec, plans.adapters)
        base_name = None if recipe.pretrain.steps else recipe.model.path
        with exporting(saved, target) as folder:
            peft.write_peft(saved.weights, folder, spec, plans.adapters, recipe.lora, base_name)
        if base_name is None:
            done += " Its base is the run's own, so the files name no model to load it onto."
    else:
        if layout != "bf16":
            export_formats.check_expressible(plan, spec, layout)
        if plans.adapters:
            reader = merging_reader(saved, plans.adapters, base or _base_of(saved, recipe), spec)
        else:
            reader = plain_reader(saved.weights, spec)
        with exporting(saved, target) as folder, reader as read:
            write_model(saved, folder, read, spec, plan, layout)

    if layout not in ("bf16", "peft"):
        return f"{done}\n{serving_advice(layout, plan.precision, target)}"
    return done + unquantized if plan.quantized else done


def _base_of(saved: Saved, recipe: Recipe) -> Path:
    folder = base_folder(recipe, saved)
    if folder is None:
        raise UserError("this run's base is random, and no folder holds it, so there is nothing to merge into.")
    if not folder.is_dir():
        raise UserError(f"the adapter's base was in {folder}, which is gone. Name its folder with --base.")
    return folder
