"""What the operations take and give, beside plain tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_rl.config.recipe import MOST_KEPT
from nvfp4_rl.families.mixers import PAGE, GatedDeltaNet
from nvfp4_rl.families.spec import Rope
from nvfp4_rl.quant.formats import Quantized, peak
from nvfp4_rl.quant.minifloat import per_row

SIGMOID_EPSILON = 1e-20  # added to the sum of a sigmoid router's chosen scores, as in transformers
MASS_UNIT = 2.0**32  # top-p sums probabilities as integers, in which the most likely token has this much


class Scaled(NamedTuple):
    """Stands for `values * row_scale[:, None]`, or for `values` if there is no scale.

    A quantized GEMM multiplies unscaled operands and rounds to BF16. The next operation applies the FP32 factor that
    each row still lacks. The gradient that flows to `values` is that of the scaled product.
    """

    values: Tensor
    row_scale: Tensor | None = None


class Recurrence(NamedTuple):
    """Where each of `B` sequences has its recurrent state, and how far that has come. All int32."""

    slots: Tensor
    absorbed: Tensor  # the tokens that its matrices have absorbed. With 0, nothing in the slot is read
    settled: Tensor  # those that they are to have absorbed after this pass


class RecurrentState(NamedTuple):
    """One layer's: see `families.mixers.Recurrent`."""

    matrices: Tensor  # [slots, heads, value size, key size]
    recent: Tensor  # [slots, n, inputs]: position p is at p % n


class DeltaRule(NamedTuple):
    """A Gated DeltaNet's weights between its projections."""

    spec: GatedDeltaNet
    convolution: Tensor  # [channels, taps], the oldest token's first
    a_log: Tensor  # [heads]: the log of the rate of decay
    dt_bias: Tensor  # [heads]

    def share(self, rank: int, ranks: int) -> "DeltaRule":
        """Return the rule of one rank's heads."""
        spec = self.spec
        return DeltaRule(
            replace(spec, heads=spec.heads // ranks, key_heads=spec.key_heads // ranks),
            _by_rank(self.convolution.T, spec.channels, ranks)[rank].T.contiguous(),
            *(each.chunk(ranks)[rank].clone() for each in (self.a_log, self.dt_bias)),  # a view may be misaligned
        )

    def input_shares(self, x: Tensor, ranks: int) -> Tensor:
        """Cut `[T, inputs]` into `[ranks, T, the inputs of a rank's heads]`."""
        return _by_rank(x, [*self.spec.channels, self.spec.heads, self.spec.heads], ranks)


def _by_rank(x: Tensor, sizes: list[int], ranks: int) -> Tensor:
    return torch.cat([part.unflatten(1, (ranks, -1)).transpose(0, 1) for part in x.split(sizes, 1)], 2)


class Softmax(NamedTuple):
    """How attention weighs its keys."""

    scale: float
    window: int | None = None  # a query sees only so many, its own included
    sinks: Tensor | None = None  # [heads]: one more score for each query, which has no value


@dataclass(frozen=True)
class Sequences:
    """Where each of `B` sequences lies. Its queries are its last tokens. Tensors are int32."""

    query_starts: Tensor  # [B + 1]: sequence b has the queries query_starts[b]:query_starts[b + 1]
    key_lengths: Tensor  # [B]: its keys, those of the queries included
    queries: Sequence[int]  # how many each has, for the host
    # A sampler's keys are in pages of the cache. A trainer's lie end to end, and the host knows how many each has.
    pages: Tensor | None = None  # [B, P]
    key_starts: Tensor | None = None  # [B + 1]
    keys: Sequence[int] = ()
    recurrence: Recurrence | None = None  # in a sampler whose model has recurrent layers

    def __post_init__(self) -> None:
        assert (self.pages is None) == (self.key_starts is not None) == bool(self.keys), "say where the keys are"

    @cached_property
    def most_queries(self) -> int:
        return max(self.queries)

    @property
    def most_keys(self) -> int:
        """A bound that the host knows."""
        return max(self.keys) if self.pages is None else self.pages.shape[1] * PAGE

    @cached_property
    def by_query(self) -> tuple[Tensor, Tensor]:
        """Each query's sequence, and how many keys it sees."""
        query = torch.arange(sum(self.queries), dtype=torch.int32, device=self.query_starts.device)
        ends = self.query_starts[1:]
        sequence = torch.searchsorted(ends, query, right=True, out_int32=True)
        return sequence, (self.key_lengths - ends)[sequence] + query + 1


class Attended(NamedTuple):
    values: Tensor
    log_sum: Tensor | None = None  # [heads, T]: of the softmax's denominator, if the back end's backward needs it


@dataclass(frozen=True)
class Rotary:
    """A head is cut into runs of `span` values. In each run, the first half is paired with the second."""

    table: Tensor  # [positions, D]: each pair's cosine, then each pair's sine
    span: int
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    norm_offset: float = 0.0


@dataclass(frozen=True)
class ExpertRows:
    """`T * k` choices laid out as rows, sorted by expert and within an expert by token. All int32."""

    offsets: Tensor  # [E + 1]: expert e has the rows offsets[e]:offsets[e + 1]
    source: Tensor  # [T * k]: each row's token
    expert: Tensor  # [T * k]: each row's expert
    rows: Tensor  # [T, k]: each choice's row
    usual_rows: int | None = None  # if the experts leave rows unused after their last: about how many they do use


class RowWeights(NamedTuple):
    """What a quantized GEMM's rows need to know of the weights that they will meet."""

    outer_scale: Tensor  # [E]
    expert: Tensor  # [R]: each row's

    def row_scale(self, q: Quantized, source: Tensor | None) -> Tensor:
        """Return the outer scale of each of the rows `source` of `q`, times that of its weights."""
        outer = per_row(q.amax, len(q.codes)) * (1 / peak(q))
        return (outer if source is None else outer[source]) * self.outer_scale[self.expert]


class Scores(NamedTuple):
    """One value for each row of `logits / temperature`."""

    logprob: Tensor  # of the row's token
    entropy: Tensor
    log_norm: Tensor


class ScoreGradients(NamedTuple):
    """What the gradient of the logits needs of each row."""

    tokens: Tensor
    temperature: Tensor
    entropy: Tensor
    log_norm: Tensor
    grad_logprob: Tensor
    grad_entropy: Tensor


class Truncation(NamedTuple):
    """Each row's top-k and top-p."""

    top_k: Tensor  # int32, and 0 for none
    top_p: Tensor  # float64, and 1 for none
    is_listed: Tensor  # int32: whether its set is wanted as a list. Only for a row with a top-k or a top-p


class RaggedSets(NamedTuple):
    """A set of tokens for each of `T` rows, end to end."""

    tokens: Tensor  # int32
    starts: Tensor  # [T]
    sizes: Tensor  # [T]

    def padded(self, rows: slice) -> Tensor:
        """Return these as `Backend.truncate` lists them."""
        places = torch.arange(MOST_KEPT, device=self.tokens.device)
        index = (self.starts[rows, None] + places).clamp_(max=len(self.tokens) - 1)
        return self.tokens[index].where(places < self.sizes[rows, None], -1)


@cache
def rotary_table(positions: int, head_size: int, rope: Rope, device: torch.device) -> Tensor:
    """The angles are FP32 products, as in transformers: pretrained weights have learned that rounding.

    Pairs that are not rotated get a cosine of 1 and a sine of 0.
    """
    span = int(head_size * rope.share)
    if rope.scaled_frequencies:
        frequencies = torch.tensor(rope.scaled_frequencies)
    else:
        frequencies = 1.0 / rope.theta ** (torch.arange(0, span, 2).float() / span)
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    unrotated = torch.ones(positions, (head_size - span) // 2)
    parts = [angles.cos() * rope.amplitude, unrotated, angles.sin() * rope.amplitude, 0 * unrotated]
    return torch.cat(parts, 1).float().to(device)


def occupied(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each expert that has rows, and those rows. This waits for the device."""
    for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
        if stop > start:
            yield expert, slice(start, stop)
