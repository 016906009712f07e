"""What a model computes, apart from its weights' values."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nvfp4_rl.errors import UserError


@dataclass(frozen=True)
class GroupedAttention:
    """Several query heads share each key/value head."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qk_norm: bool = False
    qkv_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UserError(
                f"num_attention_heads, {self.heads}, must be a multiple of num_key_value_heads, {self.kv_heads}."
            )


@dataclass(frozen=True)
class LatentAttention:
    """Keys and values, and with a `query_rank` the queries too, pass through a narrow projection."""

    heads: int
    query_rank: int | None
    kv_rank: int
    plain_size: int  # the part of a query or key head that is not rotated
    rotary_size: int
    value_size: int


@dataclass(frozen=True)
class DenseMLP:
    size: int


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token passes through, beside its routed experts."""

    size: int
    gated: bool


@dataclass(frozen=True)
class MoE:
    experts: int
    top_k: int
    expert_size: int
    normalize_top_k: bool
    shared: SharedExpert | None = None

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise UserError("num_experts_per_tok is larger than the number of experts.")


@dataclass(frozen=True)
class LayerSpec:
    attention: GroupedAttention | LatentAttention
    ffn: DenseMLP | MoE


@dataclass(frozen=True)
class Spelling:
    """How a family's published checkpoints differ from Qwen3-MoE's."""

    renames: tuple[tuple[str, str], ...] = ()  # (a part of Qwen's name for a tensor, this family's), applied in order
    stacked_experts: bool = False  # a projection of all experts is one tensor

    def of(self, name: str) -> str:
        for qwens, own in self.renames:
            name = name.replace(qwens, own)
        return name


@dataclass(frozen=True)
class ModelSpec:
    family: str
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocabulary: int
    max_positions: int
    rope_theta: float
    norm_eps: float
    tied_embeddings: bool
    init_std: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    spelling: Spelling = Spelling()
    config: dict[str, Any] = field(default_factory=dict, compare=False)  # `config.json` as it was given

    @cached_property
    def trainable(self) -> bool:
        """Whether `model/` has a module for every part. If not, the model can only be planned."""
        first = self.layers[0]
        if len(set(self.layers)) > 1 or not isinstance(first.attention, GroupedAttention):
            return False
        return isinstance(first.ffn, MoE) and (first.ffn.shared is None or first.ffn.shared.gated)

    @property
    def attention(self) -> GroupedAttention:
        """That of every layer of a trainable model."""
        attention = self.layers[0].attention
        assert self.trainable and isinstance(attention, GroupedAttention)
        return attention

    @property
    def moe(self) -> MoE:
        """That of every layer of a trainable model."""
        ffn = self.layers[0].ffn
        assert self.trainable and isinstance(ffn, MoE)
        return ffn
