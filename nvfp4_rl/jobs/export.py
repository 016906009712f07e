"""`export`: a run's newest weights, for serving."""

import shlex
from pathlib import Path

from nvfp4_rl.checkpoint.export import write_export
from nvfp4_rl.checkpoint.export_formats import serving_advice
from nvfp4_rl.checkpoint.saved import Saved, latest
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.registry import describe
from nvfp4_rl.jobs.planning import precision_plans, recipe_of


def export(run: Path, target: Path, layout: str) -> str:
    """Return what to tell the user. `run` is an `output_dir`, or one checkpoint in it."""
    saved = Saved.read(run) if (run / "training").is_dir() else latest(run / "checkpoints")
    if saved is None:
        raise UserError(f"{run} has no checkpoint. Give the output_dir of a run.")
    spec = describe(saved.model_config())
    plan = precision_plans(recipe_of(saved), spec).sampler
    write_export(saved, spec, plan, layout, target)
    done = f"Wrote step {saved.step} to {target}."
    if layout != "bf16":
        return f"{done}\n{serving_advice(layout, plan.precision, shlex.quote(str(target)))}"
    if plan.quantized:
        return f"{done} These are the weights before quantization, not quite the policy that was trained."
    return done
