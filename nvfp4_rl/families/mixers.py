"""The part of a layer that mixes tokens. Each kind says which weights it has, and what it keeps of earlier tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.weight import Published, Weight, sorted_pieces

PAGE = 64  # tokens in a page of the cache, and in one of attention's tiles of keys
SCALE_BYTES = 2  # of each token and head in an FP8 cache
LATENT_SCORE_BYTES = 1 << 29  # that latent attention holds at a time


def _projection(name: str, module: str, outputs: int, inputs: int) -> Weight:
    return replace(Weight.plain(name, module, outputs, inputs, part="attention"), is_quantizable=True)


@dataclass(frozen=True)
class Paged:
    """A state that has some values for each token, in pages. A token's are written once, and can be computed again."""

    parts: int  # such as a key and a value
    heads: int
    size: int
    window: int | None = None  # if a token reads only so many, its own included
    is_fp8: bool = False

    @property
    def token_bytes(self) -> int:
        return self.parts * self.heads * (self.size + SCALE_BYTES if self.is_fp8 else 2 * self.size)


@dataclass(frozen=True)
class Recurrent:
    """A state that each token overwrites: an FP32 matrix for each head, and the layer's most recent inputs.

    The matrices absorb only tokens that are certain. Those after them, such as drafts, run again from their inputs.
    """

    matrices: tuple[int, int, int]
    inputs: int  # values of each token
    taps: int  # a token needs the inputs of so many, its own included

    def recent_tokens(self, drafts: int) -> int:
        """A step may be launched before the one before it is read, so the tokens of two can be uncertain."""
        return self.taps + 2 * (1 + drafts)

    def sequence_bytes(self, drafts: int) -> int:
        return 4 * prod(self.matrices) + 2 * self.inputs * self.recent_tokens(drafts)


type State = Paged | Recurrent


@dataclass(frozen=True)
class GroupedAttention:
    """Several query heads share each key/value head."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    gated: bool = False  # each head's output is multiplied by the sigmoid of a second query
    sinks: bool = False  # each head has a learned score, which joins the softmax and has no value
    window: int | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UserError(
                f"num_attention_heads, {self.heads}, must be a multiple of num_key_value_heads, {self.kv_heads}."
            )
        if self.window is not None and self.window < 1:
            raise UserError(f"sliding_window must be at least 1, not {self.window}.")

    def state(self) -> Paged:
        """A key and a value for each head."""
        return Paged(2, self.kv_heads, self.head_size, self.window)

    def weights(self, hidden: int) -> Iterator[Weight]:
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        # Megatron keeps each key/value head next to its query heads.
        parts = (("q_proj", (1 + self.gated) * queries), ("k_proj", keys), ("v_proj", keys))
        qkv = Published("qkv_proj", parts, self.kv_heads, self._gates_last()).under("self_attn")
        rows = sum(size for _, size in parts)
        yield Weight("self_attention.linear_qkv", (rows, hidden), qkv, "attention", is_quantizable=True)
        if self.qkv_bias:
            yield Weight("self_attention.qkv_bias", (rows,), qkv, role="bias")
        if self.qk_norm:
            yield Weight.norm("self_attention.q_layernorm", "self_attn.q_norm", self.head_size)
            yield Weight.norm("self_attention.k_layernorm", "self_attn.k_norm", self.head_size)
        yield _projection("self_attention.linear_proj", "self_attn.o_proj", hidden, queries)
        if self.output_bias:
            yield Weight.vector("self_attention.proj_bias", "self_attn.o_proj", hidden, "bias")
        if self.sinks:
            yield Weight.vector("self_attention.sinks", "self_attn", self.heads, "sinks")

    def _gates_last(self) -> tuple[range, ...]:
        """A published gate follows its query."""
        if not self.gated:
            return ()
        size, group = self.head_size, self.heads // self.kv_heads
        ungated: list[range] = []
        gates: list[range] = []
        for first in range(0, self.kv_heads * (2 * group + 2) * size, (2 * group + 2) * size):
            its_queries, its_gates = sorted_pieces(first, group, (size, size))
            ungated += [*its_queries, range(its_gates[-1].stop, its_gates[-1].stop + 2 * size)]
            gates += its_gates
        return (*ungated, *gates)

    @property
    def saved_values(self) -> int:
        """How many the backward needs of each token."""
        return ((5 if self.gated else 3) * self.heads + 4 * self.kv_heads) * self.head_size

    @property
    def gathered_values(self) -> tuple[int, int]:
        """How many a context rank holds of every rank's tokens: keys and values, and their gradients."""
        return 2 * self.kv_heads * self.head_size, 2 * self.heads * self.head_size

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
        expansion = _projection("self_attention.linear_kv_up_proj", "self_attn.kv_b_proj", expanded, rank)
        yield replace(expansion, is_quantizable=False)  # its halves are multiplied head by head
        yield _projection("self_attention.linear_proj", "self_attn.o_proj", hidden, self.heads * self.value_size)

    @property
    def saved_values(self) -> int:
        each_head = 3 * self.nope_dim + 3 * self.rotary_size + 2 * self.value_size
        return self.heads * each_head + 2 * (self.kv_rank + (self.query_rank or 0))

    @property
    def gathered_values(self) -> tuple[int, int]:
        expanded = self.heads * (self.nope_dim + self.rotary_size + self.value_size)
        return expanded, expanded

    def scratch_bytes(self, tokens: int) -> float:
        """Each head's query and output at the latent's width, and the scores."""
        each_head = 2 * self.kv_rank + self.nope_dim + 3 * self.rotary_size + self.value_size
        return tokens * 2 * self.heads * each_head + min(4 * self.heads * tokens**2, LATENT_SCORE_BYTES)


@dataclass(frozen=True)
class GatedDeltaNet:
    """Linear attention. Each head has a matrix from keys to values, which decays and is corrected by every token."""

    heads: int  # of values. Neighbours share a query and a key
    key_heads: int
    key_size: int
    value_size: int
    taps: int  # of the causal convolution over queries, keys and values
    by_key_head: bool = False  # whether the published projections keep each key head's rows together

    length_eps: ClassVar[float] = 1e-6  # queries and keys are scaled to a length of 1

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise UserError(
                f"linear_num_value_heads, {self.heads}, must be a multiple of linear_num_key_heads, {self.key_heads}."
            )

    @property
    def channels(self) -> list[int]:
        """Of the queries, the keys and the values."""
        keys = self.key_heads * self.key_size
        return [keys, keys, self.heads * self.value_size]

    @property
    def inputs(self) -> int:
        """The channels, then each head's strength of correction, then each head's step of decay."""
        return sum(self.channels) + 2 * self.heads

    def state(self) -> Recurrent:
        return Recurrent((self.heads, self.value_size, self.key_size), self.inputs, self.taps)

    def weights(self, hidden: int) -> Iterator[Weight]:
        channels, values = sum(self.channels), self.heads * self.value_size
        projection = self._projection().under("linear_attn")
        convolution = Published("conv1d", (("conv1d", channels),), is_convolution=True).under("linear_attn")
        shape = (self.inputs + values, hidden)
        yield Weight("self_attention.in_proj", shape, projection, "attention", is_quantizable=True)
        yield Weight("self_attention.conv1d", (channels, self.taps), convolution)
        yield Weight.vector("self_attention.A_log", "linear_attn", self.heads, "A_log")
        yield Weight.vector("self_attention.dt_bias", "linear_attn", self.heads, "dt_bias")
        yield Weight.plain("self_attention.out_norm", "linear_attn.norm", self.value_size)
        yield _projection("self_attention.out_proj", "linear_attn.out_proj", hidden, values)

    def _projection(self) -> Published:
        """Ours gives the `inputs`, and then the gate of the output."""
        channels, values = sum(self.channels), self.heads * self.value_size
        if not self.by_key_head:
            sizes = {"qkv": channels, "b": self.heads, "a": self.heads, "z": values}
            return Published("in_proj", tuple((f"in_proj_{name}", rows) for name, rows in sizes.items()))
        group = self.heads // self.key_heads
        q, k, v, z = sorted_pieces(0, self.key_heads, [self.key_size] * 2 + [group * self.value_size] * 2)
        b, a = sorted_pieces(channels + values, self.key_heads, (group, group))
        parts = (("in_proj_qkvz", channels + values), ("in_proj_ba", 2 * self.heads))
        return Published("in_proj", parts, order=q + k + v + b + a + z)

    @property
    def saved_values(self) -> int:
        return self.inputs + 4 * self.heads * self.value_size

    @property
    def gathered_values(self) -> tuple[int, int]:
        """Context ranks trade tokens for heads, so each holds no more than its share."""
        return 0, 0

    def scratch_bytes(self, tokens: int) -> float:
        """The convolution's FP32 results."""
        return tokens * 4 * self.inputs


type MixerSpec = GroupedAttention | LatentAttention | GatedDeltaNet
