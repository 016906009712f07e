"""Finding a model's config, in a folder, among the shipped ones or on the hub."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.config.recipe import Model
from nvfp4_rl.errors import SettingError, UserError, blaming
from nvfp4_rl.families.reading import EXPERT_COUNTS
from nvfp4_rl.families.registry import describe, describe_shipped
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.text import decoded

# Each is one size, under any of its names. Left to transformers' defaults, a typing error would build a huge model.
_REQUIRED = (
    ("num_hidden_layers",),
    ("hidden_size",),
    ("num_attention_heads",),
    ("vocab_size",),
    ("num_experts_per_tok",),
    (*EXPERT_COUNTS, "n_routed_experts"),
    ("moe_intermediate_size", "intermediate_size"),
)


def load_spec(model: Model, defaults: Mapping[str, Any]) -> ModelSpec:
    """Return the spec of `model.path`, with `model.config` on top. Downloads a config at most.

    `defaults` take the place of transformers' own, for keys that neither of the two gives.
    """
    if model.path is None and not model.config:
        raise SettingError("model", "needs 'path', or 'config' for a model that starts at random.")
    with blaming("model.path"):
        file = None if model.path is None else _config_file(model.path, model.revision)
        stored = _read(file) if file and file.exists() else {}
    if not stored and not model.config:
        raise SettingError("model.path", f"{model.path} has no config.json. Give its keys in model.config.")
    for names in _REQUIRED:
        if not stored and all(model.config.get(name) is None for name in names):
            raise SettingError("model.config", f"needs {' or '.join(names)}, since there is no config.json.")
    if file and file.is_relative_to(SHIPPED / "models") and not model.config:
        return describe_shipped(stored)
    with blaming("model.config" if model.config else "model.path"):
        return describe({**defaults, **stored, **model.config})


def hub_download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Return a folder with the hub model's files that match `patterns`. It is named for the commit."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client raises those of several HTTP libraries
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"'{name}' is no local folder, and the hub did not provide it: {cause}") from None


def _config_file(path: str, revision: str | None) -> Path:
    """A job always has a revision, so the shipped copies serve only commands that download nothing."""
    if Path(path).is_absolute():
        if not Path(path).is_dir():
            raise UserError(f"{path} is a file. Give the folder that holds the checkpoint.")
        return Path(path, "config.json")
    if revision is None and (shipped := SHIPPED / "models" / f"{path}.json").exists():
        return shipped
    return hub_download(path, revision, ["config.json"]) / "config.json"


def _read(file: Path) -> dict[str, Any]:
    try:
        return json.loads(decoded(file.read_bytes()))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None
