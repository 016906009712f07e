"""What a job writes to `output_dir` beside its logs and checkpoints, and its hold on that folder."""

import json
from contextlib import AbstractContextManager
from pathlib import Path

from nvfp4_rl.checkpoint.run_folder import exclusive, is_among, recipe_file
from nvfp4_rl.config import yaml_text
from nvfp4_rl.config.paths import local_inputs
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.planning import precision_plans
from nvfp4_rl.precision.table import modules
from nvfp4_rl.report.files import keep_superseded, write_whole
from nvfp4_rl.report.trackers import Track, tracking


def hold_folder(recipe: Recipe) -> AbstractContextManager[None]:
    return exclusive(Path(recipe.output_dir), local_inputs(recipe))


def record_settings(recipe: Recipe, spec: ModelSpec) -> None:
    """Call when a stage is past its last check, so that a refused resume changes nothing."""
    folder = Path(recipe.output_dir)
    plans = precision_plans(recipe, spec)
    tables = {"trainer": modules(plans.trainer)}
    if recipe.rollout.precision:
        tables["sampler"] = modules(plans.sampler)
    write_whole(folder / "precision.json", json.dumps(tables))
    file = recipe_file(folder, recipe.files)
    if not is_among(file, recipe.files):
        write_recipe(recipe, file)


def write_recipe(recipe: Recipe, file: Path) -> None:
    values = recipe.model_dump(mode="json")
    text = yaml_text.dump(values)
    if file.exists() and file.read_bytes() != text.encode():
        keep_superseded(file).chmod(0o600)
    write_whole(file, text, private=values != recipe.masked())  # it keeps its secrets, so that it can be run


def track_metrics(recipe: Recipe, stage: str, done: int, writer: bool) -> AbstractContextManager[Track]:
    return tracking(Path(recipe.output_dir), recipe.logging, recipe.masked(), stage, done, writer)
