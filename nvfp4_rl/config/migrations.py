"""Bringing what an earlier release read or wrote up to date. `tests/released/` has a run and a recipe of each.

To rename or retire a recipe key, add it to `MOVED_KEYS`. To change `state.json`, raise `FORMAT_VERSION` and add a step.
"""

from collections.abc import Callable
from typing import Any

from nvfp4_rl.config.yaml_text import Document
from nvfp4_rl.errors import Key

FORMAT_VERSION = 3

# A released key -> its name today, or None if it no longer has an effect.
MOVED_KEYS: dict[Key, Key | None] = {("data", "raw_answers"): None}

# A run that began with format version 1 or 2 keeps these, where its recipe leaves them out.
_DEFAULTS_OF_VERSION_2: dict[str, Any] = {
    "precision.overrides": [],
    "algorithm.value.gae_lambda": 0.95,
    "algorithm.loss": "ppo",
    "eval.temperature": 0.0,
    "rollout.stop_in_thoughts": True,
}

# Released recipes name these by a private path.
_MOVED_FUNCTIONS = {"nvfp4_rl.tasks.environments:checksum_reward": "checksum"}

# Version 1 had its own defaults for these keys of a `config.json`, and not those of transformers.
IMPLIED_CONFIG_KEYS = ("num_key_value_heads", "max_position_embeddings", "shared_expert_intermediate_size")

# Version 1 knew the KL reference only by a few values of its dense matrices.
REFERENCE_PROBE = "the KL reference's dense weights"


def move_keys(document: Document) -> None:
    """Give the keys of a recipe, a user's or a stored one, their present names."""
    data = document.values.get("data")
    if isinstance(data, dict) and isinstance(reward := data.get("reward"), str):
        data["reward"] = _MOVED_FUNCTIONS.get(reward, reward)
    for old, new in MOVED_KEYS.items():
        section = document.values
        for name in old[:-1]:
            section = section.get(name) if isinstance(section, dict) else None
        if not isinstance(section, dict) or old[-1] not in section:
            continue
        value = section.pop(old[-1])
        if new is None:
            continue
        section = document.values
        for name in new[:-1]:
            section = section.setdefault(name, {})
        section[new[-1]] = value
        if old in document.locations:
            document.locations[new] = document.locations[old]


def upgrade_model_config(config: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return a checkpoint's `config.json` with what its release took for granted written out."""
    if format_version > 1:
        return config
    implied = {"num_key_value_heads": config["num_attention_heads"], "max_position_embeddings": 32768}
    if config["model_type"] == "qwen2_moe":
        implied["shared_expert_intermediate_size"] = 0
    return config | {key: value for key, value in implied.items() if config.get(key) is None}


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's `state.json` as this release would have written it. Its version stays on record."""
    for version in range(state["format_version"], FORMAT_VERSION):
        state = _STEPS[version](state)
    move_keys(Document(state["recipe"]))
    return state


def kept_defaults(state: dict[str, Any]) -> dict[str, Any]:
    """Return the earlier defaults that a checkpoint's run began with, by their keys."""
    return _DEFAULTS_OF_VERSION_2 if state["beginning"].get("version", FORMAT_VERSION) <= 2 else {}


def gave_reduced_labels(state: dict[str, Any]) -> bool:
    """Whether the release that wrote a checkpoint gave some rewards a label's result in place of the label."""
    return state["format_version"] <= 2


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    inputs = dict(state["inputs"])
    if "model.path" in inputs:
        inputs[REFERENCE_PROBE] = inputs.pop("model.path")
    data_state = {"holds_out": state["recipe"]["data"]["eval_path"] is None, "as_version_1": True}
    return state | {"inputs": inputs, "sha256": {}, "beginning": data_state}


def _from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    recipe = state["recipe"]
    recipe["rollout"]["stop_in_thoughts"] = True
    recipe["algorithm"]["loss"] = "ppo"
    data_state = dict(state["beginning"])
    data_state["version"] = 1 if data_state.pop("as_version_1", False) else 2
    data_state["raw_answers"] = recipe["data"].get("raw_answers", False)
    return state | {"beginning": data_state, "pinned": []}


_STEPS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _from_version_1, 2: _from_version_2}
