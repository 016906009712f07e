"""Finding a model's config, in a folder, among the shipped ones or on the hub."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.config.recipe import Model
from nvfp4_rl.errors import SettingError, UserError, blaming, did_you_mean
from nvfp4_rl.families.json_files import read_object
from nvfp4_rl.families.reading import EXPERT_COUNTS, HEAD_LAYER_COUNTS, declared_keys, family_of, overridden, text_part
from nvfp4_rl.families.registry import check_family, describe, describe_shipped
from nvfp4_rl.families.spec import TEXT_CONFIG, ModelSpec
from nvfp4_rl.families.weight_files import ADAPTER_CONFIG, check_no_adapter

# Each is one size, under any of its names. Left to transformers' defaults, a typing error would build a huge model.
_REQUIRED = (
    ("num_hidden_layers",),
    ("hidden_size",),
    ("num_attention_heads",),
    ("vocab_size",),
    ("num_experts_per_tok",),
    EXPERT_COUNTS,
    ("moe_intermediate_size", "intermediate_size"),
)
# transformers reads these without declaring them, or published configs have them to no effect.
_UNDECLARED = {
    "head_dim",
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "original_max_position_embeddings",
    "quantization_config",
    "model_type",
    "torch_dtype",
    "auto_map",
    "_name_or_path",
    "layer_types",
    "max_window_layers",
    "use_mrope",
    "scoring_func",
    "topk_method",
    "moe_layer_freq",
    "full_attention_interval",
    *HEAD_LAYER_COUNTS,
}


def load_spec(model: Model, defaults: Mapping[str, Any]) -> ModelSpec:
    """Return the spec of `model.path`, with `model.config` on top. Downloads a config at most.

    `defaults` take the place of transformers' own, for keys that neither of the two gives.
    """
    if model.path is None and not model.config:
        raise SettingError("model", "needs 'path', or 'config' for a model that starts at random.")
    with blaming("model.path"):
        file = None if model.path is None else _config_file(model.path, model.revision)
        stored = read_object(file) if file else {}
        if file and not stored:
            check_no_adapter(file.parent)
    if not stored and not model.config:
        raise SettingError("model.path", f"{model.path} has no config.json. Give its keys in model.config.")
    if not stored:
        with blaming("model.config"):
            _check_sizes_are_given(overridden({}, model.config))
    if file and file.is_relative_to(SHIPPED / "models") and not model.config:
        return describe_shipped(stored)
    with blaming("model.config" if model.config else "model.path"):
        return describe(overridden({**defaults, **stored}, model.config))


def check_typed_keys(typed: Mapping[str, Any], spec: ModelSpec) -> None:
    """Refuse a key of `model.config` that would have no effect."""
    config = text_part(spec.config)
    known = declared_keys(spec.family) | declared_keys(family_of(config)) | _UNDECLARED
    known |= set(EXPERT_COUNTS if spec.moe else ())
    nested = typed.get(TEXT_CONFIG) if spec.spelling.is_multimodal else None
    given = {key: value for key, value in {**typed, **(nested or {})}.items() if value is not None}
    for key in given:
        if key not in known:
            problem = f"{spec.family} has no such key. Remove it, or set it to null.{did_you_mean(key, known)}"
            raise SettingError(("model", "config", key), problem)
        if winner := _overrules(key, spec):
            raise SettingError(("model", "config", key), f"would give way to {winner}. Set that, or make it null.")
    for place in (config, config.get("rope_parameters") or {}):
        if (theta := place.get("rope_theta")) and float(theta) != spec.rope.theta:
            winner = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
            problem = f"a rope_theta of {theta} would give way to {spec.rope.theta:g}. Put the right one in {winner}"
            raise SettingError("model.config", f"{problem}, and set the others to null.")


def _overrules(key: str, spec: ModelSpec) -> str | None:
    """Return the key of the config that says otherwise than this one, and holds."""
    config = spec.text_config
    value: Any = config.get(key)
    if key == "partial_rotary_factor" and value != spec.rope.share:
        return f"rope_parameters.{key}"
    if key == "full_attention_interval" and (kinds := config.get("layer_types")):
        full = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
        return None if full == [number for number in range(1, len(kinds) + 1) if number % value == 0] else "layer_types"
    first, second = HEAD_LAYER_COUNTS
    return first if key == second and config.get(first) not in (None, value) else None


def _check_sizes_are_given(config: Mapping[str, Any]) -> None:
    check_family(config)
    config = text_part(config)
    declared = declared_keys(family_of(config))
    for names in _REQUIRED:
        if declared.intersection(names) and all(config.get(name) is None for name in names):
            own_names = [name for name in names if name in declared]
            raise UserError(f"needs {' or '.join(own_names)}, since there is no config.json.")


def hub_download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Return a folder with the hub model's files that match `patterns`. It is named for the commit."""
    from huggingface_hub import snapshot_download

    from nvfp4_rl.progress import DownloadBar

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=DownloadBar))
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
    return hub_download(path, revision, ["config.json", ADAPTER_CONFIG]) / "config.json"
