"""Warnings about settings that are allowed, and probably not what was meant."""

import logging

from nvfp4_rl.config.algorithm import TEACHER
from nvfp4_rl.config.recipe import Recipe

# Each key counts only with the other. Whoever turns that one off by name knows it, and gets no warning.
_SWITCHES = {
    "pretrain.data": "pretrain.steps",
    "rollout.sampler_ranks": "rollout.max_staleness",
    "rollout.max_in_flight": "rollout.max_staleness",
    "algorithm.teacher.weight": TEACHER,
    "algorithm.teacher.precision": TEACHER,
}

logger = logging.getLogger(__name__)


def warn_of_doubtful_settings(recipe: Recipe) -> None:
    for key, switch in _SWITCHES.items():
        if recipe.sets(key) and not (recipe.value(switch) or recipe.sets(switch)):
            logger.warning(f"{key} has no effect without {switch}.")
    if recipe.lora.alpha and not recipe.lora.rank:
        logger.warning("lora.alpha has no effect without lora.rank: whole weights are trained.")
    speculation = recipe.rollout.speculation
    turned_off = speculation.method == "none" and recipe.sets("rollout.speculation.method")
    if speculation.drafter and speculation.method != "drafter" and not turned_off:
        logger.warning("rollout.speculation.drafter has no effect without rollout.speculation.method=drafter.")
    algorithm = recipe.algorithm
    if algorithm.ratio == "sequence" and not algorithm.has_several_updates:
        logger.warning("algorithm.ratio=sequence has no effect with one update a step. Raise algorithm.mini_batches.")
    if algorithm.meets_rounding_noise(recipe.precision) and algorithm.settled(recipe.precision).loss == "ppo":
        logger.warning(
            "With quantized activations and several updates a step, PPO's clipping also reacts to rounding. "
            "Watch clipped_share, or set algorithm.loss=cispo."
        )
