"""The keys of a transformers config that the families have in common."""

from dataclasses import replace
from typing import Any

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import GroupedAttention, MixerSpec
from nvfp4_rl.families.rope import max_positions, read_rope
from nvfp4_rl.families.spec import DenseMLP, LayerSpec, ModelSpec, MoE

Config = Any  # a `transformers.PretrainedConfig`, which is slow to import


def model_spec(config: Config, layers: list[LayerSpec], rotates_a_part: bool = False, **particular: Any) -> ModelSpec:
    require(config, hidden_act="silu")
    return ModelSpec(
        family=config.model_type,
        layers=tuple(layers),
        hidden_size=config.hidden_size,
        vocabulary=config.vocab_size,
        rope=read_rope(config, rotates_a_part),
        max_positions=max_positions(config),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        init_std=config.initializer_range,
        **particular,
    )


def grouped_attention(config: Config, scale: float | None = None, **particular: Any) -> GroupedAttention:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return GroupedAttention(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=head_size,
        scale=head_size**-0.5 if scale is None else scale,
        **particular,
    )


def layers_by_type(config: Config, mixers: dict[str, MixerSpec], ffn: DenseMLP | MoE) -> list[LayerSpec]:
    if unknown := set(config.layer_types) - mixers.keys():
        raise UserError(f"layer_types has {min(unknown)!r}; with these keys, supported are {', '.join(mixers)}.")
    return [LayerSpec(mixers[kind], ffn) for kind in config.layer_types]


def layers_with_windows(config: Config, attention: GroupedAttention, ffn: DenseMLP | MoE) -> list[LayerSpec]:
    """For the families whose `layer_types` say which layers have the sliding window."""
    mixers: dict[str, MixerSpec] = {"full_attention": attention}
    if config.sliding_window:
        mixers["sliding_attention"] = replace(attention, window=config.sliding_window)
    return layers_by_type(config, mixers, ffn)


def require(config: Config, **supported: Any) -> None:
    """Refuse a config in which one of these keys has another value."""
    for key, value in supported.items():
        if (given := getattr(config, key, value)) != value:
            raise UserError(f"{key} is {given!r}; only {value!r} is supported.")
