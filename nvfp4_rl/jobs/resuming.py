"""Whether a recipe may go on from a checkpoint."""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nvfp4_rl.checkpoint.saved import Saved, latest
from nvfp4_rl.config.paths import revision_keys
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.yaml_text import flatten
from nvfp4_rl.families.registry import describe
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.planning import recipe_of

# Changing these would make the saved weights, optimizer state or data position mean something else.
_BINDING = (
    "seed",
    "model.",
    "lora.",
    "pretrain.",
    "sft.",
    "precision.",
    "data.",
    "algorithm.name",
    "optimizer.offload",
)
_BINDING_A_BRANCH = ("model.", "lora.", "pretrain.", "sft.", "algorithm.name", "optimizer.offload")
_OF_PRETRAINING = ("model.path", "model.config", "model.tokenizer", "pretrain.")
_OF_STAGE = {"pretrain": _OF_PRETRAINING, "sft": (*_OF_PRETRAINING, "model.freeze", "lora.", "sft.")}
_INCIDENTAL = (
    "output_dir",
    "steps",
    "checkpoint.reset_optimizer",
    "logging.",
    "endpoint.host",
    "endpoint.port",
    "endpoint.public_host",
    "endpoint.max_request_mib",
    "pretrain.checkpoint_every",
    "sft.checkpoint_every",
    "sft.eval_every",
    "launch.executor",
    "launch.env.",
    "launch.gpu_memory",
    "launch.timeout_minutes",
    "launch.slurm.",
    "data.date",
    "data.concurrency",
    "data.calls_per_worker",
    "data.timeout",
    "data.on_error",
    "data.max_failed_share",
)


logger = logging.getLogger(__name__)


def resumable(recipe: Recipe) -> Saved | None:
    """Return the RL checkpoint to go on from, if there is one. Refuse one that the recipe's keys do not fit."""
    saved = latest(Path(recipe.output_dir, "checkpoints"))
    if saved is None:
        return None
    if recipe.self_check:
        raise recipe.error("output_dir", f"a self-check cannot resume {saved.folder}. Set another output_dir.")
    if recipe.steps and not (saved.is_of_rl or saved.is_branch):
        raise recipe.error("output_dir", f"{saved.folder} is from a loop of your own. {way_on(saved)}")
    finished = saved.step >= recipe.steps and not (saved.is_branch or recipe.is_for_own_loop)
    binding = binding_keys(saved, recipe)
    for key, change in changes(saved, recipe).items():
        if key.startswith("checkpoint."):
            continue
        if finished or (key.startswith(binding) and not key.startswith("data.eval_")):
            way_out = (
                "Set another output_dir, or delete that one." if key.startswith(_BINDING_A_BRANCH) else way_on(saved)
            )
            raise recipe.error(
                key,
                f"changed from {change}, but {recipe.output_dir} holds {'a finished run' if finished else 'a run'} "
                f"of {saved.step} steps with the old value. {way_out}",
            )
    check_layout(saved, recipe)
    saved.check_sizes(saved.files())
    return saved


def changes(saved: Saved, recipe: Recipe) -> dict[str, str]:
    """Return the settings that differ from those that `saved` was made with. Newer keys count as their defaults."""
    stored = recipe_of(saved)
    # Another revision is judged by its content.
    incidental = (*_INCIDENTAL, *revision_keys(stored).values(), *revision_keys(recipe).values())
    then = flatten(stored.masked())
    now = flatten(recipe.masked())
    differing = (key for key in then | now if then.get(key) != now.get(key) and not key.startswith(incidental))
    return {key: f"{then.get(key)!r} to {now.get(key)!r}" for key in differing}


def binding_keys(saved: Saved, recipe: Recipe) -> tuple[str, ...]:
    """Return the beginnings of the keys that must stay as they are, for a recipe to go on from `saved`."""
    if stage := saved.stage:
        keys = _OF_STAGE[stage.key]
        if not saved.is_branch:
            return ("seed", *keys)
        return (
            keys
            if saved.is_result
            else (*(key for key in keys if key != f"{stage.key}."), f"{stage.key}.optimizer.offload")
        )
    if saved.is_branch:
        draws_its_start_again = recipe.keeps_reading_its_start and not (recipe.model.path or recipe.stages)
        return ("seed", *_BINDING_A_BRANCH) if draws_its_start_again else _BINDING_A_BRANCH
    return tuple(key for key in _BINDING if key != "data." or not recipe.is_for_own_loop)


def way_on(saved: Saved) -> str:
    command = shlex.join(["nvfp4-rl", "branch", str(saved.folder), "NEW_DIR"])
    return f"Set another output_dir. To go on from there with the change, run: {command} key=value"


def same_layout(saved: Saved, recipe: Recipe) -> bool:
    """Whether the optimizer's buffers, which are saved by place and not by name, lie as they did."""
    then, now = (
        (each.parallel.expert, each.parallel.pipeline, each.trainer_ranks, each.trainer.spec, each.megatron)
        for each in (recipe_of(saved), recipe)
    )
    return then == now


def check_layout(saved: Saved, recipe: Recipe) -> None:
    if not same_layout(saved, recipe) and not recipe.checkpoint.reset_optimizer:
        raise recipe.error(
            "parallel",
            f"{saved.folder} was saved under another layout, trainer.spec or megatron section. Its weights load under "
            "any, but its optimizer state does not. Set checkpoint.reset_optimizer=true to start Adam afresh.",
        )


def announce_changes(saved: Saved, recipe: Recipe) -> None:
    for key, change in changes(saved, recipe).items():
        logger.warning(f"{key} changes from {change} at step {saved.step}.")
    if recipe.optimizer.schedule == "cosine" and recipe_of(saved).steps != recipe.steps:
        logger.warning("The cosine schedule now ends at another step, so the learning rate jumps.")
    if not same_layout(saved, recipe):
        logger.warning("The layout has changed, so Adam's moments start afresh.")


def check_same_model(saved: Saved, recipe: Recipe, spec: ModelSpec) -> None:
    """Refuse a `config.json` that now describes another function of the same weights."""
    stored = describe(saved.model_config())
    if replace(stored, init_std=spec.init_std, max_positions=spec.max_positions) == spec:
        return
    then = flatten(stored.config)
    now = flatten(spec.config)
    differing = [f"{key} from {then.get(key)} to {now.get(key)}" for key in then | now if then.get(key) != now.get(key)]
    raise recipe.error(
        "model.path",
        f"its config has changed since {saved.folder} was saved: {', '.join(differing)}. "
        "Put that back, or set another output_dir.",
    )


def check_content(saved: Saved, recipe: Recipe, fingerprints: Mapping[str, str]) -> None:
    """Refuse inputs that have changed behind their names. `fingerprints` are by the key that names the input."""
    for key, fingerprint in fingerprints.items():
        if has_changed(saved, key, fingerprint):
            way_out = "Set another output_dir." if key.startswith(_BINDING_A_BRANCH) else way_on(saved)
            raise recipe.error(key, f"its content has changed since {saved.folder} was saved. {way_out}")


def has_changed(saved: Saved, name: str, fingerprint: str) -> bool:
    return saved.state["inputs"].get(name, fingerprint) != fingerprint
