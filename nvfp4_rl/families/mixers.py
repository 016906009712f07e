"""The part of a layer that mixes tokens. Each kind says which weights it has, and what it keeps of earlier tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.weight import Published, Weight

PAGE = 64  # tokens in a page of the cache, and in one of attention's tiles of keys
LATENT_SCORE_BYTES = 1 << 29  # that latent attention holds at a time

_projection = partial(Weight.plain, part="attention")


@dataclass(frozen=True)
class Paged:
    """A state that has some values for each token, in pages. A token's are written once, and can be computed again."""

    parts: int  # such as a key and a value
    heads: int
    size: int

    @property
    def token_bytes(self) -> int:
        return self.parts * self.heads * self.size * 2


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

    def state(self) -> Paged:
        """A key and a value for each head."""
        return Paged(2, self.kv_heads, self.head_size)

    def weights(self, hidden: int) -> Iterator[Weight]:
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        # Megatron keeps each key/value head next to its query heads.
        parts = (("q_proj", queries), ("k_proj", keys), ("v_proj", keys))
        qkv = Published("qkv_proj", parts, runs=self.kv_heads).under("self_attn")
        yield Weight("self_attention.linear_qkv", (queries + 2 * keys, hidden), qkv, "attention")
        if self.qkv_bias:
            yield Weight("self_attention.qkv_bias", (queries + 2 * keys,), qkv, role="bias")
        if self.qk_norm:
            yield Weight.plain("self_attention.q_layernorm", "self_attn.q_norm", self.head_size)
            yield Weight.plain("self_attention.k_layernorm", "self_attn.k_norm", self.head_size)
        yield _projection("self_attention.linear_proj", "self_attn.o_proj", hidden, queries)

    @property
    def saved_values(self) -> int:
        """How many the backward needs of each token."""
        return (3 * self.heads + 4 * self.kv_heads) * self.head_size

    def scratch_bytes(self, tokens: int) -> float:
        """Return what a forward holds for a moment, beside its inputs and outputs."""
        return 0


@dataclass(frozen=True)
class LatentAttention:
    """Keys and values, and with a `query_rank` the queries too, pass through a narrow projection."""

    heads: int
    query_rank: int | None
    kv_rank: int
    nope_dim: int  # the part of a query or key head that is not rotated
    rotary_size: int
    value_size: int
    scale: float
    interleaved: bool  # whether neighbours are rotated together, or else the two halves

    norm_eps: ClassVar[float] = 1e-6  # of the two narrow norms, whatever the model's is

    def state(self) -> Paged:
        """One latent, followed by the rotated key that all heads share."""
        return Paged(1, 1, self.kv_rank + self.rotary_size)

    def weights(self, hidden: int) -> Iterator[Weight]:
        queries = self.heads * (self.nope_dim + self.rotary_size)
        rank = self.kv_rank
        if self.query_rank is None:
            yield _projection("self_attention.linear_q_proj", "self_attn.q_proj", queries, hidden)
        else:
            yield _projection("self_attention.linear_q_down_proj", "self_attn.q_a_proj", self.query_rank, hidden)
            yield Weight.plain("self_attention.q_layernorm", "self_attn.q_a_layernorm", self.query_rank)
            yield _projection("self_attention.linear_q_up_proj", "self_attn.q_b_proj", queries, self.query_rank)
        narrow = rank + self.rotary_size
        expanded = self.heads * (self.nope_dim + self.value_size)
        yield _projection("self_attention.linear_kv_down_proj", "self_attn.kv_a_proj_with_mqa", narrow, hidden)
        yield Weight.plain("self_attention.kv_layernorm", "self_attn.kv_a_layernorm", rank)
        yield _projection("self_attention.linear_kv_up_proj", "self_attn.kv_b_proj", expanded, rank)
        yield _projection("self_attention.linear_proj", "self_attn.o_proj", hidden, self.heads * self.value_size)

    @property
    def saved_values(self) -> int:
        each_head = 3 * self.nope_dim + 3 * self.rotary_size + 2 * self.value_size
        return self.heads * each_head + 2 * (self.kv_rank + (self.query_rank or 0))

    def scratch_bytes(self, tokens: int) -> float:
        """Each head's query and output at the latent's width, and the scores."""
        each_head = 2 * self.kv_rank + self.nope_dim + 3 * self.rotary_size + self.value_size
        return tokens * 2 * self.heads * each_head + min(4 * self.heads * tokens**2, LATENT_SCORE_BYTES)


type MixerSpec = GroupedAttention | LatentAttention
