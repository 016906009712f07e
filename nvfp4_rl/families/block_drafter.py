"""What a block drafter computes, from a `config.json` of the `speculators` package: DFlash, or DSpark."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.common import Config, grouped_attention, require
from nvfp4_rl.families.mixers import PAGE, GroupedAttention, Paged
from nvfp4_rl.families.reading import read_config
from nvfp4_rl.families.rope import read_rope
from nvfp4_rl.families.spec import ModelSpec, Rope
from nvfp4_rl.families.weight import Published, Weight

_KINDS = ("dflash", "dspark")


@dataclass(frozen=True)
class DrafterSpec:
    """Qwen3's layers, run on a block: the newest token, and then masks. The policy lends its embedding."""

    hidden_size: int
    mlp_size: int
    attention: GroupedAttention
    windows: tuple[int | None, ...]  # for each layer, how many tokens before the block it sees, if not all
    windows_are_causal: bool  # within the block, which the other layers see whole
    rope: Rope
    norm_eps: float
    taps: tuple[int, ...]
    block_size: int
    first_draft: int  # the place in the block that predicts the token after the anchor
    mask_token: int
    vocabulary: int
    draft_vocabulary: int
    markov_rank: int  # of a bias on the logits that follows from the token before. DFlash has none
    config: dict[str, Any] = field(compare=False)

    @property
    def most_drafts(self) -> int:
        return self.block_size - self.first_draft

    @property
    def has_own_head(self) -> bool:
        """One for fewer tokens than the policy's, which it borrows otherwise."""
        return self.draft_vocabulary < self.vocabulary

    @property
    def states(self) -> list[Paged]:
        return [self.attention.state()] * len(self.windows)

    @cached_property
    def weights(self) -> list[Weight]:
        hidden = self.hidden_size
        gate_up = Published("gate_up_proj", (("gate_proj", self.mlp_size), ("up_proj", self.mlp_size))).under("mlp")
        layer = [
            Weight.plain("attention_norm", "input_layernorm", hidden),
            *(replace(each, name=each.name.rpartition(".")[2]) for each in self.attention.weights(hidden)),
            Weight.plain("mlp_norm", "post_attention_layernorm", hidden),
            Weight("gate_up", (2 * self.mlp_size, hidden), gate_up),
            Weight.plain("down", "mlp.down_proj", hidden, self.mlp_size),
        ]
        weights = [
            Weight.plain("context", "fc", hidden, len(self.taps) * hidden),
            Weight.plain("context_norm", "hidden_norm", hidden),
            Weight.plain("final_norm", "norm", hidden),
        ]
        for number in range(len(self.windows)):
            parent = f"layers.{number}"
            weights += [replace(each, name=f"{number}.{each.name}", source=each.source.under(parent)) for each in layer]
        if self.has_own_head:
            weights.append(Weight.plain("head", "lm_head", self.draft_vocabulary, hidden))
        if rank := self.markov_rank:
            weights.append(Weight.plain("markov_in", "markov_head.markov_w1", self.vocabulary, rank))
            weights.append(Weight.plain("markov_out", "markov_head.markov_w2", self.draft_vocabulary, rank))
        return weights

    @property
    def size(self) -> int:
        return sum(weight.size for weight in self.weights)


class _Keys(BaseModel):
    """With the format's defaults for DSpark."""

    transformer_layer_config: dict[str, Any]
    aux_hidden_state_layer_ids: Annotated[list[NonNegativeInt], Field(min_length=1)]
    mask_token_id: NonNegativeInt
    draft_vocab_size: PositiveInt = 32000
    block_size: Annotated[int, Field(ge=1, le=PAGE)] = 8
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = True
    markov_rank: NonNegativeInt = 256
    markov_head_type: Literal["vanilla"] = "vanilla"


def describe_drafter(config: dict[str, Any], policy: ModelSpec) -> DrafterSpec:
    """Refuse one that cannot draft for this policy."""
    keys = _read_keys(config)
    family = keys.transformer_layer_config.get("model_type", "qwen3")
    if family not in ("qwen3", "llama"):
        raise UserError(f"its layers' model_type is {family!r}; supported are qwen3 and llama.")
    return _described(config, keys, read_config(keys.transformer_layer_config | {"model_type": family}), policy)


def describe_new_drafter(config: dict[str, Any], policy: ModelSpec) -> DrafterSpec:
    """The same without importing transformers, for a `new_drafter_config`: it leaves nothing to a default."""
    keys = _read_keys(config)
    return _described(config, keys, SimpleNamespace(**keys.transformer_layer_config), policy)


def _described(config: dict[str, Any], keys: _Keys, layers: Config, policy: ModelSpec) -> DrafterSpec:
    require(layers, hidden_act="silu", attention_bias=False)
    kinds = getattr(layers, "layer_types", None) or ["full_attention"] * layers.num_hidden_layers
    window = getattr(layers, "sliding_window", None)
    spec = DrafterSpec(
        hidden_size=layers.hidden_size,
        mlp_size=layers.intermediate_size,
        attention=grouped_attention(layers, qk_norm=True),
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        windows_are_causal=not keys.sliding_window_non_causal,
        rope=read_rope(layers, rotates_a_part=False),
        norm_eps=layers.rms_norm_eps,
        taps=tuple(keys.aux_hidden_state_layer_ids),
        block_size=keys.block_size,
        first_draft=0 if keys.sample_from_anchor else 1,
        mask_token=keys.mask_token_id,
        vocabulary=layers.vocab_size,
        draft_vocabulary=keys.draft_vocab_size,
        markov_rank=keys.markov_rank,
        config=config,
    )
    _check_fit(spec, policy)
    return spec


def new_drafter_config(policy: ModelSpec, name: str | None, first_layer: int, drafts: int) -> dict[str, Any]:
    """Return that of a small DSpark, which reads the policy `name` from `first_layer` on."""
    hidden, end = policy.hidden_size, len(policy.layers)
    head_size = 128 if hidden >= 2048 else 64 if hidden >= 256 else 32
    heads = max(hidden // head_size, 1)
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": name, "architectures": policy.config.get("architectures") or []},
        },
        "transformer_layer_config": {
            "model_type": "qwen3",
            "num_hidden_layers": 2,
            "hidden_size": hidden,
            "intermediate_size": 3 * hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": max(count for count in (1, 2, 3, 4) if heads % count == 0),
            "head_dim": head_size,
            "hidden_act": "silu",
            "attention_bias": False,
            "rms_norm_eps": 1e-6,
            "vocab_size": policy.vocabulary,
            "max_position_embeddings": policy.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": policy.rope.theta},
        },
        "aux_hidden_state_layer_ids": sorted({end - (end - first_layer) * thirds // 3 for thirds in range(3)}),
        "mask_token_id": policy.vocabulary - 1,
        "draft_vocab_size": policy.vocabulary,
        "block_size": drafts,
        "sample_from_anchor": True,
        "markov_rank": 128,
        "markov_head_type": "vanilla",
        "enable_confidence_head": False,
        "dtype": "bfloat16",
    }


def _read_keys(config: dict[str, Any]) -> _Keys:
    if (kind := config.get("speculators_model_type")) not in _KINDS:
        raise UserError(f"its speculators_model_type is {kind!r}; supported are {' and '.join(_KINDS)}.")
    if kind == "dflash":
        config = {"sample_from_anchor": False} | config | {"markov_rank": 0}
    try:
        return _Keys.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{first['loc'][0]} in its config.json: {first['msg'].lower()}.") from None


def _check_fit(spec: DrafterSpec, policy: ModelSpec) -> None:
    sizes = {"hidden_size": (spec.hidden_size, policy.hidden_size), "vocab_size": (spec.vocabulary, policy.vocabulary)}
    for key, (own, policys) in sizes.items():
        if own != policys:
            raise UserError(f"it was made for another model: its {key} is {own}, and the policy's is {policys}.")
    if max(spec.taps) > len(policy.layers):
        raise UserError(f"it reads the input of layer {max(spec.taps)}, and the policy has {len(policy.layers)}.")
    if spec.mask_token >= spec.vocabulary or spec.draft_vocabulary > spec.vocabulary:
        raise UserError(f"its mask_token_id and draft_vocab_size must lie within the {spec.vocabulary} tokens.")
    if not spec.most_drafts:
        raise UserError("a block_size of 1 holds only the anchor, and leaves nothing to draft.")
