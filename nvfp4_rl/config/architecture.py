"""A model's dimensions, read from its Hugging Face config without loading transformers or any weights."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nvfp4_rl.config.families import FAMILIES, Family
from nvfp4_rl.config.fields import Positive, Section
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError, did_you_mean

# Where several keys are given, older and newer releases of transformers differ.
_SHARED_SETTINGS = {
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads num_attention_heads",
    "head_size": "head_dim",
    "experts": "num_experts num_local_experts",
    "top_k": "num_experts_per_tok",
    "vocabulary": "vocab_size",
    "max_positions": "max_position_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "init_std": "initializer_range",
}
_ONLY_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "use_sliding_window": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "rope_type": "default",
}


class Architecture(Section):
    config: dict[str, Any]
    layers: Positive
    hidden_size: Positive
    heads: Positive
    kv_heads: Positive
    head_size: Positive
    experts: Positive
    top_k: Positive
    expert_size: Positive
    vocabulary: Positive
    max_positions: Positive = 32768
    rope_theta: float = 10000.0
    norm_eps: float = 1e-6
    tied_embeddings: bool = False
    init_std: float = 0.02
    qk_norm: bool = False
    normalize_top_k: bool = True
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    qkv_bias: bool = False
    shared_expert_size: int = 0  # of one shared expert, which has a gate
    # DeepSeek-V3's ungated shared experts, dense first layers and latent attention
    shared_experts: int = 0
    dense_layers: int = 0
    dense_size: int = 0
    q_rank: int = 0
    kv_rank: int = 0
    rope_size: int = 0
    value_size: int = 0

    @property
    def family(self) -> Family:
        return FAMILIES[self.config["model_type"]]

    def config_key(self, name: str) -> str:
        """Return what `config.json` calls one of these fields."""
        return (_SHARED_SETTINGS | self.family.settings).get(name, name).split()[0]


def recipe_architecture(recipe: Recipe) -> Architecture:
    """Return the architecture of `model.path`, with `model.config` on top. Downloads a config at most."""
    model = recipe.model
    if model.path is None and not model.config:
        raise recipe.error("model", "needs 'path', or 'config' for a model that starts at random.")
    try:
        stored = {} if model.path is None else _stored_config(model.path, model.revision)
    except UserError as error:
        raise recipe.error("model.path", str(error)) from None
    if not stored and not model.config:
        raise recipe.error("model.path", f"{model.path} has no config.json. Give its keys in model.config.")
    try:
        return parse_architecture(stored | model.config)
    except UserError as error:
        raise recipe.error("model.config" if model.config else "model.path", str(error)) from None


def parse_architecture(config: dict[str, Any]) -> Architecture:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        hint = did_you_mean(model_type, FAMILIES)
        raise UserError(f"model_type is '{model_type}'; supported are {', '.join(FAMILIES)}.{hint}")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    merged: dict[str, Any] = {"rope_type": rope.get("type")} | config | rope
    given = {key: value for key, value in merged.items() if value is not None}
    if FAMILIES[model_type].trainable:
        _check_supported(given)
    if isinstance(heads := given.get("num_attention_heads"), int) and isinstance(given.get("hidden_size"), int):
        given.setdefault("head_dim", given["hidden_size"] // max(heads, 1))

    settings = _SHARED_SETTINGS | FAMILIES[model_type].settings
    found = {name: given[key] for name, keys in settings.items() for key in keys.split()[::-1] if key in given}
    try:
        architecture = Architecture(config=config, **FAMILIES[model_type].defaults | found)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"{settings[str(detail['loc'][0])].split()[0]}: {detail['msg'].lower()}.") from None
    if architecture.heads % architecture.kv_heads:
        raise UserError("num_attention_heads must be a multiple of num_key_value_heads.")
    if architecture.top_k > architecture.experts:
        raise UserError("num_experts_per_tok is larger than the number of experts.")
    return architecture


def _check_supported(config: dict[str, Any]) -> None:
    if config.get("quantization_config"):
        raise UserError("this checkpoint is already quantized. Training needs the BF16 original.")
    for key, supported in _ONLY_SUPPORTED.items():
        if config.get(key, supported) != supported:
            raise UserError(f"{key} is {config[key]!r}; only {supported!r} is supported.")


def _stored_config(path: str, revision: str | None) -> dict[str, Any]:
    """A job always has a revision, so the shipped copies serve only commands that download nothing."""
    if Path(path).is_absolute():
        if not Path(path).is_dir():
            raise UserError(f"{path} is a file. Give the folder that holds the checkpoint.")
        file = Path(path, "config.json")
    elif revision or not (file := SHIPPED / "models" / f"{path}.json").exists():
        file = hub_download(path, revision, ["config.json"]) / "config.json"
    try:
        return json.loads(file.read_text(encoding="utf-8-sig")) if file.exists() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None


def hub_download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Return a folder with the hub model's files that match `patterns`. It is named for the commit."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client raises those of several HTTP libraries
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"'{name}' is no local folder, and the hub did not provide it: {cause}") from None
