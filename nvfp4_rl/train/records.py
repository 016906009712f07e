"""The settings that a run keeps beside its logs."""

import json
from pathlib import Path

from nvfp4_rl.config import yaml_text
from nvfp4_rl.config.run_folder import is_read_from, recipe_file
from nvfp4_rl.precision.table import modules
from nvfp4_rl.report.files import keep_superseded, write_whole
from nvfp4_rl.train.workbench import Workbench


def record_settings(bench: Workbench) -> None:
    """Call when a stage is past its last check, so that a refused resume changes nothing."""
    if bench.world.rank != 0:
        return
    recipe = bench.recipe
    tables = {"trainer": modules(bench.blueprint("trainer").policy)}
    if recipe.rollout.precision:
        tables["sampler"] = modules(bench.blueprint("rollout").policy)
    write_whole(Path(recipe.output_dir, "precision.json"), json.dumps(tables))
    file, text = recipe_file(recipe), yaml_text.dump(recipe.model_dump(mode="json"))
    if is_read_from(recipe, file):
        return
    if file.exists() and file.read_bytes() != text.encode():
        keep_superseded(file)
    write_whole(file, text)
