"""Measuring a policy on its own responses to training prompts, as the scale search and `sensitivity` do."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from torch import Tensor

from nvfp4_rl.checkpoint.input_profiles import stored_input_profiles
from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.checkpoint.stages import STAGES
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.corpus import Corpus
from nvfp4_rl.data.task import HeldOutSet, Task
from nvfp4_rl.distributed.world import World
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.jobs.assembly import build_evaluation
from nvfp4_rl.jobs.inputs import model_folder
from nvfp4_rl.jobs.planning import precision_plans
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.quant.input_profile import profile_shape
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.samplers import Samplers
from nvfp4_rl.train.input_profiles import measure_input_profiles
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Samples
from nvfp4_rl.train.supervised import weighted

CALIBRATION_PROMPTS = 64

logger = logging.getLogger(__name__)


def settle_input_profiles(
    recipe: Recipe, policy: LanguageModel, world: World, samplers: Samplers, task: Task, saved: Saved | None
) -> None:
    """Give `policy` what its own scale search and the samplers' need: its weights' profiles, or else new ones."""
    profiles, missing = known_profiles(recipe, policy, saved)
    if missing and not task.training:
        raise recipe.error(
            "precision.scale_search", "it measures the experts' inputs on prompts, so it needs data.path."
        )
    if missing:
        samplers.update(policy, version=0, is_provisional=True)
        samples = own_responses(recipe, task, samplers, CALIBRATION_PROMPTS)
        profiles |= _measured(policy, MicroBatchRunner(world, recipe.trainer.micro_batch_tokens), samples, missing)
    policy.use_input_profiles(profiles)


def profiles_on_corpus(policy: Policy, corpus: Corpus, weights: Sequence[Weight]) -> dict[str, Tensor]:
    """For a run that ends with a supervised stage: it has no responses of its own, and its export needs profiles."""
    samples = weighted([text for number in range(CALIBRATION_PROMPTS) for text in corpus.texts(number)])
    return _measured(policy.model, policy.trainer.runner, Samples.of(samples), weights)


def _measured(
    model: LanguageModel, runner: MicroBatchRunner, samples: Samples, weights: Sequence[Weight]
) -> dict[str, Tensor]:
    profiles = measure_input_profiles(model, runner, samples, weights)
    tokens = sum(header.length for header in samples.headers)
    logger.info(f"Measured the experts' inputs for the scale search, on {tokens:,} tokens")
    return profiles


def known_profiles(
    recipe: Recipe, policy: LanguageModel, saved: Saved | None
) -> tuple[dict[str, Tensor], list[Weight]]:
    """Return those that came with its weights, and the searched weights that have none."""
    plans = precision_plans(recipe, policy.blueprint.spec)
    searched = dict.fromkeys([*policy.blueprint.plan.searched, *plans.sampler.searched])
    folder = _source_of_weights(recipe, saved) if searched else None
    profiles = _stored_profiles(folder, searched) if folder else {}
    return profiles, [weight for weight in searched if weight.name not in profiles]


def _source_of_weights(recipe: Recipe, saved: Saved | None) -> Path | None:
    if saved:
        return saved.weights
    results = [Path(recipe.output_dir, stage.result) for stage in STAGES if stage.key in recipe.stages]
    return next(filter(Path.exists, results[::-1]), None) or model_folder(recipe)


def _stored_profiles(folder: Path, weights: Collection[Weight]) -> dict[str, Tensor]:
    stored = stored_input_profiles(folder)
    found = [weight for weight in weights if weight.name in stored]
    for weight in found:
        if stored[weight.name].shape != profile_shape(*weight.shape[::2]):
            raise UserError(f"the scale search's profiles in {folder} are another model's, by that of {weight.label}.")
    if found:
        logger.info(f"The scale search uses the profiles that came with {folder}")
    return {weight.name: stored[weight.name] for weight in found}


def own_responses(recipe: Recipe, task: Task, samplers: Samplers, prompts: int) -> Samples:
    """Play about that many training problems once each. The samplers are paused afterwards."""

    def as_in_training(assignments: Sequence[Assignment]) -> list[Group]:
        """The profiles are part of the policy, so no key in `eval` may change them."""
        return samplers.sample([replace(each, has_training_rules=True) for each in assignments])

    sets = _some_training_problems(task, prompts, recipe.seed)
    by_set = build_evaluation(recipe, sets, recipe.rollout.temperature).play(as_in_training, step=0)
    samplers.pause()
    groups = [group for groups in by_set.values() for group in groups]
    return Samples.of_segments((group, each) for group in groups for each in group.trajectories).bare()


def _some_training_problems(task: Task, count: int, seed: int) -> list[HeldOutSet]:
    """Each set gives its share by weight. Only an environment has a say in the text, so no reward is called."""
    total = sum(each.weight for each in task.training)
    sets = []
    for each in task.training:
        usable = each.usable
        share = min(max(round(count * each.weight / total), 1), len(usable))
        origin = replace(each.origin, scoring=replace(each.origin.scoring, rewards=()))
        sets.append(HeldOutSet(origin, Random(seed).sample(usable, share), samples=1))
    return sets
