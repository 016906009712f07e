"""`--dry-run`: reading the data as the job would."""

import logging
from pathlib import Path

from nvfp4_rl.checkpoint.saved import latest
from nvfp4_rl.config.paths import hub_inputs
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.sets import habits_of, read_source, reading_for, scoring_of
from nvfp4_rl.errors import UserError, dotted
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.inputs import load_chat, task_of, with_commits

logger = logging.getLogger(__name__)


def check_data(recipe: Recipe, spec: ModelSpec) -> None:
    """Scripts are often read where the hub is out of reach, so that alone fails nothing."""
    try:
        recipe = with_commits(recipe)
    except UserError as error:
        logger.warning(f"Not checked: the inputs on the hub, and the prompts' lengths. {error}")
        _read_local_sets(recipe)
        return
    task = task_of(recipe, load_chat(recipe, spec), latest(Path(recipe.output_dir, "checkpoints")))
    logger.info(f"The data loads: {task.summary}.")


def _read_local_sets(recipe: Recipe) -> None:
    data = recipe.data
    habits = habits_of(data, recipe.eval.environment_kwargs)
    for evaluating, sources in ((False, data.training_sets()), (True, data.evaluation_sets())):
        for source in sources.values():
            if dotted(source.key("path")) not in hub_inputs(recipe):
                scoring = scoring_of(source, recipe.eval.environment_kwargs if evaluating else {})
                reading = reading_for(scoring, habits[scoring], data.raw_answers, as_version_1=False)
                logger.info(f"{source.path} loads: {len(read_source(source, reading, evaluating)):,} problems.")
