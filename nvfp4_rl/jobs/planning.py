"""What follows from a recipe before any tensor exists: its model, the precision of each weight, and the layout."""

import datetime
import logging
from dataclasses import dataclass
from math import gcd
from pathlib import Path
from typing import Any

from nvfp4_rl.checkpoint.saved import Saved, latest, latest_of, latest_of_any_stage
from nvfp4_rl.checkpoint.stages import STAGES
from nvfp4_rl.config.algorithm import TEACHER
from nvfp4_rl.config.load import stored_recipe
from nvfp4_rl.config.migrations import IMPLIED_CONFIG_KEYS, kept_defaults
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.pages import pages_for
from nvfp4_rl.families.adapters import Factors, adapters_of
from nvfp4_rl.families.loading import load_spec
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.precision.plan import PrecisionPlan, frozen_weights, resolve

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plans:
    trainer: PrecisionPlan
    sampler: PrecisionPlan
    stages: dict[str, PrecisionPlan]  # by key
    frozen: frozenset[str]  # the names of the weights that SFT and RL leave alone
    adapters: dict[str, Factors]  # with `lora.rank`, for all the others


def model_spec(recipe: Recipe) -> ModelSpec:
    """Where the config leaves a key out, saved weights decide it, so that they keep their shapes."""
    return load_spec(recipe.model, _settled_config_keys(recipe))


def precision_plans(recipe: Recipe, spec: ModelSpec) -> Plans:
    trainer = resolve(recipe.precision, spec)
    samplers_own = recipe.rollout.precision
    frozen = frozen_weights(recipe.model.freeze, spec)
    adapters = adapters_of(spec, recipe.lora, frozen)
    if recipe.lora.rank and not adapters:
        raise recipe.error("model.freeze", "this freezes every projection, so lora.rank has nothing to train.")
    return Plans(
        trainer=trainer,
        sampler=resolve(samplers_own, spec, ("rollout", "precision")) if samplers_own else trainer,
        stages={key: resolve(recipe.value(key).precision, spec, (key, "precision")) for key, *_ in STAGES},
        frozen=frozenset(trainer.choices.keys() - adapters.keys()) if adapters else frozen,
        adapters=adapters,
    )


def recipe_of(saved: Saved) -> Recipe:
    return stored_recipe(saved.state["recipe"], saved.folder)


def expert_ranks(recipe: Recipe, spec: ModelSpec) -> int:
    """`auto` is as many as fit into one node, so that no token crosses the network on its way to an expert."""
    if recipe.parallel.expert != "auto":
        return recipe.parallel.expert
    return gcd(spec.ffn.experts, recipe.launch.processes, recipe.trainer_ranks // recipe.parallel.pipeline)


def with_earlier_runs(recipe: Recipe) -> Recipe:
    """Find the weights of a run that `model` names, and keep the defaults that the run in `output_dir` began with."""
    settings: dict[str, Any] = {}
    for key in ("model.path", "model.tokenizer", TEACHER):
        if (path := Path(recipe.value(key) or "")).is_absolute() and (saved := _checkpoint_at(path)):
            if saved.has_adapter and key != "model.tokenizer":
                problem = f"{saved.folder} holds only an adapter. Export it with --format bf16, or branch from it."
                raise recipe.error(key, problem)
            settings[key] = str(saved.weights)
    run = Path(recipe.output_dir)
    for saved in filter(None, [*(latest_of(stage, run) for stage in STAGES), latest(run / "checkpoints")]):
        settings |= {key: value for key, value in kept_defaults(saved.state).items() if not recipe.sets(key)}
    return recipe.replaced(settings)


def _checkpoint_at(path: Path) -> Saved | None:
    if (path / "state.json").exists() and (path / "weights").is_dir():
        return Saved.read(path)
    return None if (path / "config.json").exists() else latest_of_any_stage(path) or latest(path)


def with_settled_layout(recipe: Recipe, spec: ModelSpec) -> Recipe:
    """Replace `parallel.expert: auto` by a number. A run keeps the one that its optimizer was saved under."""
    if recipe.parallel.expert != "auto":
        return recipe
    if saved := latest_of_any_stage(Path(recipe.output_dir)):
        then = recipe_of(saved)
        if (then.trainer_ranks, then.parallel.pipeline) == (recipe.trainer_ranks, recipe.parallel.pipeline):
            return recipe.replaced({"parallel.expert": then.parallel.expert})
    return recipe.replaced({"parallel.expert": expert_ranks(recipe, spec)})


def layout_of_all_ranks(recipe: Recipe) -> Parallel:
    """Return that of a command which only measures. It also has the ranks that would only sample."""
    stage = recipe.launch.world_size // recipe.parallel.pipeline
    return recipe.parallel.model_copy(update={"context": gcd(recipe.parallel.context, stage)})


def as_one_sampler(recipe: Recipe) -> Recipe:
    """Return the recipe for one process with the whole model, and the cache of one of the job's samplers."""
    layout = {"launch.nodes": 1, "launch.processes": 1, "parallel": Parallel(), "megatron": {}}
    rollout = {"max_staleness": 0, "sampler_ranks": None, "expert_parallel": 1, "cache_tokens": cache_tokens(recipe)}
    rollout |= {"keep_cache": False, "cache_sequences": sampler_limits(recipe).cache_sequences}
    unused = {"trainer.spec": "nvfp4_rl"}
    return recipe.replaced(layout | unused | {f"rollout.{key}": value for key, value in rollout.items()})


def within_positions(recipe: Recipe, spec: ModelSpec) -> Recipe:
    """End a served chat where the model does. A run that never sampled has not had to fit its lengths to that."""
    if recipe.longest_sequence <= spec.max_positions:
        return recipe
    logger.info(f"A chat may have {spec.max_positions:,} tokens, which is all the model's positions.")
    return recipe.replaced({"rollout.max_episode_tokens": spec.max_positions})


def with_settled_date(recipe: Recipe) -> Recipe:
    """A chat template may write today's date, and a resumed run must have the prompts that it had."""
    saved = latest_of_any_stage(Path(recipe.output_dir))
    first_day = recipe_of(saved).data.date if saved else None
    return recipe.replaced({"data.date": recipe.data.date or first_day or datetime.date.today()})


def _settled_config_keys(recipe: Recipe) -> dict[str, Any]:
    """Return what the weights that the job starts from took for keys that a config may leave out."""
    saved = latest_of_any_stage(Path(recipe.output_dir))
    if saved is None or saved.state["recipe"]["model"]["path"] != recipe.model.path:
        saved = Saved.that_holds(Path(recipe.model.path)) if recipe.model.path else None
    config = saved.model_config() if saved else {}
    return {key: config[key] for key in IMPLIED_CONFIG_KEYS if key in config}


def sampler_limits(recipe: Recipe) -> Limits:
    """By default each sequence has room for one snapshot too."""
    rollout = recipe.rollout
    return Limits(
        rollout.max_batch,
        recipe.longest_sampled_sequence,
        cache_tokens(recipe),
        max_drafts=rollout.speculation.max_drafts,
        cache_sequences=rollout.cache_sequences or 2 * sequences_at_once(recipe),
    )


def full_sequences(recipe: Recipe, spec: ModelSpec) -> int:
    """Return how many sequences of the longest length one sampler decodes at once, if they share no prompt."""
    limits = sampler_limits(recipe)
    sizes = limits.cache_sizes(spec.states, has_drafter=False)
    return min(sizes.pages // pages_for(recipe.longest_sequence), sizes.sequences or limits.max_batch, limits.max_batch)


def sequences_at_once(recipe: Recipe) -> int:
    return min(recipe.prompts_per_sampler * recipe.rollout.samples, recipe.rollout.max_batch)


def cache_tokens(recipe: Recipe) -> int:
    """Return the size of each sampler's cache. By default it holds that sampler's sequences at full length."""
    rollout = recipe.rollout
    if rollout.cache_tokens:
        return rollout.cache_tokens
    if rollout.max_staleness and not (recipe.sampler_ranks or rollout.max_in_flight):
        # The trainer leaves no more room than without staleness, and episodes under way are half as long on average.
        return cache_tokens(recipe.replaced({"rollout.max_staleness": 0}))
    sequences = sequences_at_once(recipe)
    # A prompt's samples share its pages, and are spread over samplers only as far as that still fits.
    has_turns = any(source.environment for source in recipe.data.training_sets().values())
    shares_prompts = not (rollout.max_episode_tokens or rollout.max_staleness or has_turns)
    if shares_prompts and recipe.prompts_per_sampler * rollout.samples <= rollout.max_batch:
        batch = recipe.prompts_per_sampler * recipe.data.max_prompt_tokens + sequences * (rollout.max_tokens + 2 * PAGE)
    else:
        batch = sequences * (recipe.longest_sequence + PAGE)
    return max(batch, recipe.longest_sampled_sequence)
