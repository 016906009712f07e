"""`nvfp4-rl branch`: the folder and the recipe of a run that goes on from another's checkpoint."""

import json
import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nvfp4_rl.checkpoint.branches import ORIGIN, is_branch_of, seed_branch
from nvfp4_rl.checkpoint.run_folder import RECIPE, is_occupied, recorded_recipe
from nvfp4_rl.checkpoint.saved import BRANCHED_FROM, Saved, checkpoint_at
from nvfp4_rl.config.load import changed_recipe
from nvfp4_rl.config.paths import revision_keys
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.secrets import MASK, masked, unmasked
from nvfp4_rl.config.yaml_text import flatten, read_file
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.checks import check_settings
from nvfp4_rl.jobs.planning import recipe_of
from nvfp4_rl.jobs.records import write_recipe
from nvfp4_rl.jobs.resuming import binding_keys, changes, check_layout

logger = logging.getLogger(__name__)


def branch(checkpoint: Path, folder: Path, settings: Sequence[str], starts: bool) -> Recipe:
    """Make the branch, unless `folder` is that very one already, and return its recipe."""
    saved = checkpoint_at(checkpoint)
    recipe = _recipe(saved, folder, settings)
    _check(saved, recipe, starts)
    run = Path(recipe.output_dir)
    command = shlex.join(["nemo-run", "launch", str(run / RECIPE)])
    if not (run / ORIGIN).exists():
        _make(saved, recipe)
    elif not (starts and is_branch_of(saved, run)):
        raise UserError(f"{run} is a branch already. Name another folder, or go on with that one: {command}")
    logger.info(f"{run} branches off {saved.folder}." + ("" if starts else f" Start it with: {command}"))
    return recipe


def _recipe(saved: Saved, folder: Path, settings: Sequence[str]) -> Recipe:
    then = recipe_of(saved)
    if any(setting.startswith("output_dir=") for setting in settings):
        raise UserError("NEW_DIR is the branch's output_dir. Leave that setting out.")
    own = f"output_dir={json.dumps(str(folder), ensure_ascii=False)}"
    recipe = changed_recipe(_with_secrets(saved, then), saved.folder / "state.json", [own, *settings])
    for key, revision in revision_keys(recipe).items():
        if recipe.value(key) != then.value(key) and (recipe.value(revision) or "") == then.value(revision):
            recipe = recipe.replaced({revision: None})  # a commit of what the key named before
    return recipe


def _with_secrets(saved: Saved, then: Recipe) -> dict[str, Any]:
    """A checkpoint has them masked, and only its run's recipe has them."""
    values = then.model_dump(mode="json")
    if MASK in json.dumps(values) and (file := recorded_recipe(saved.run)).is_file():
        return unmasked(values, read_file(file).values)
    return values


def _check(saved: Saved, recipe: Recipe, starts: bool) -> None:
    check_settings(recipe)
    for key, value in flatten(recipe.model_dump(mode="json")).items():
        if MASK in str(value) and masked("", tuple(key.split("."))) == MASK:
            raise recipe.error(key, f"the checkpoint has this secret masked, and its run's {RECIPE} lacks it. Set it.")
    binding = binding_keys(replace(saved, state=saved.state | {BRANCHED_FROM: ""}), recipe)
    for key, change in changes(saved, recipe).items():
        if key.startswith(binding):
            way_out = "To begin anew from its weights, name it in model.path."
            raise recipe.error(key, f"changed from {change}, which the checkpoint cannot go on under. {way_out}")
    if not saved.is_result:
        key = f"{saved.stage.key}.steps" if saved.stage else "steps"
        if starts and recipe.value(key) <= saved.step:
            raise UserError(f"the checkpoint is of step {saved.step}, and steps count on from there. Set {key} higher.")
        if recipe.parallel.expert != "auto":
            check_layout(saved, recipe)


def _make(saved: Saved, recipe: Recipe) -> None:
    """The folder appears whole or not at all."""
    run = Path(recipe.output_dir)
    if is_occupied(run):
        raise UserError(f"{run} exists. A branch needs a new folder, or an empty one.")
    try:
        run.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{run.name}.", dir=run.parent) as beside:
            partial = Path(beside, "run")
            seed_branch(saved, partial)
            write_recipe(recipe, partial / RECIPE)
            partial.rename(run)
    except OSError as error:
        raise UserError(f"could not write {run}: {error.strerror}.") from None
