"""What a back end provides.

Axes: T tokens, k choices for each, R rows sorted by expert, E experts, V key/value heads, G query heads for each of
those, D head size. Only the methods that say so are differentiable: `differentiable.py` builds the rest from pairs.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from nvfp4_rl.backends.operands import (
    Attended,
    DeltaRule,
    ExpertRows,
    RecurrentState,
    Rotary,
    RowWeights,
    Scaled,
    ScoreGradients,
    Scores,
    Sequences,
    Softmax,
    Truncation,
)
from nvfp4_rl.families.spec import Clamp, MoE
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.fp8 import FP8Tensor


class PackedWeights(torch.nn.Module, ABC):
    """One quantized projection of every local expert, `[E, N, K]`, in the form that a back end's GEMM reads.

    Loading writes in place, so CUDA graphs stay valid across weight updates.
    """

    outer_scale: Tensor  # [E]: the factor that the GEMM leaves out
    is_released = False

    def __init__(self, shape: tuple[int, int, int], scheme: Scheme, device: torch.device) -> None:
        super().__init__()
        self.shape = shape
        self.scheme = scheme
        self.operands = self._allocate(device)
        self.register_buffer("outer_scale", torch.empty(shape[0], device=device), persistent=False)
        for name, tensor in self.operands.items():  # under another name, or "weight" would pass for a parameter's
            self.register_buffer(f"operand_{name}", tensor, persistent=False)

    def load(self, q: Quantized) -> None:
        """Take the weights as `[E * N, K]`, with one `amax` for each expert."""
        self.outer_scale.copy_(q.amax * (1 / self.scheme.peak))
        for name, tensor in self._as_operands(q).items():
            if self.is_released:
                self.operands[name].untyped_storage().resize_(self.operands[name].nbytes)
            self.operands[name].copy_(tensor)
        self.is_released = False

    def release(self) -> None:
        """Free the operands' memory until the next `load`, which gives them new addresses."""
        for tensor in self.operands.values():
            tensor.untyped_storage().resize_(0)
        self.is_released = True

    def for_rows(self, layout: ExpertRows) -> RowWeights:
        return RowWeights(self.outer_scale, layout.expert)

    def multiply(self, operand: Scaled, layout: ExpertRows) -> Scaled:
        return Scaled(self(operand.values, layout.offsets, layout.usual_rows), operand.row_scale)

    @abstractmethod
    def forward(self, x: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        """Multiply unscaled rows, sorted by expert, by the unscaled weights."""

    def _allocate(self, device: torch.device) -> dict[str, Tensor]:
        experts, outputs, inputs = self.shape
        examples = self._as_operands(formats.empty(experts * outputs, inputs, experts, self.scheme, device))
        # Some are views, and a view keeps its base alive when a sampler moves it into releasable memory.
        return {name: torch.empty_like(example) for name, example in examples.items()}

    @abstractmethod
    def _as_operands(self, q: Quantized) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Backend(ABC):
    device: torch.device
    exact: bool = True  # if not, the batch may change a token's bits

    logits_at_a_time: ClassVar[int]  # how many FP32 logits are worth holding at once
    packs_operands: ClassVar[bool] = False  # whether its NVFP4 GEMM reads the activations as packed bytes
    needs_start_check: ClassVar[bool] = False  # true with chips or libraries that it has not been tested on

    @property
    def fastest(self) -> Self:
        """For results that nothing compares bit by bit."""
        return replace(self, exact=False)

    # Unquantized GEMMs

    @abstractmethod
    def matmul(self, x: Tensor, weight: Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
        """Return `[T, K] @ [N, K].T`, rounded once to `dtype`, and only then added to any `onto`."""

    @abstractmethod
    def matmul_by_head(self, x: Tensor, weights: Tensor) -> Tensor:
        """Map `[T, heads, K]` and `[heads, N, K]`, with any strides, to `[T, heads, N]`."""

    @abstractmethod
    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        """Return `grad @ weight`."""

    @abstractmethod
    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        """Add `grad.T @ x` to the FP32 `total`."""

    @abstractmethod
    def grouped_matmul(self, x: Tensor, weights: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        """`matmul` of each expert's rows with its matrix in `[E, N, K]`."""

    @abstractmethod
    def grouped_input_gradient(self, grad: Tensor, weights: Tensor, offsets: Tensor) -> Tensor: ...

    @abstractmethod
    def add_grouped_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor) -> None: ...

    # Quantized formats

    def fp8_matmul(self, x: Tensor, weight: FP8Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
        """`matmul` with the values of a weight whose scales are powers of two."""
        return self.matmul(x, self.dequantize(weight, None, torch.bfloat16), dtype, onto)

    @abstractmethod
    def quantize(self, x: Tensor, scheme: Scheme, runs: int | None = None, profile: Tensor | None = None) -> Quantized:
        """Quantize a matrix with one FP32 scale for each row, or for each of `runs` equal runs of rows.

        A scale search on weights takes the `profile` of each run's inputs: see `quant/input_profile.py`.
        """

    @abstractmethod
    def dequantize(self, q: Quantized, source: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return `q.dequantize(dtype)[source]`, or every row if `source` is None."""

    @abstractmethod
    def gemm_operand(self, q: Quantized, source: Tensor | None, weights: RowWeights, dtype: torch.dtype) -> Scaled:
        """Return the unscaled rows `source` of `q`, and the FP32 factor that each row's product will lack.

        That factor is the row's outer scale times that of its weights. The rows are in the form that this back end's
        `PackedWeights` read: values of `dtype`, or packed bytes.
        """

    def quantized_operand(self, x: Tensor, source: Tensor | None, scheme: Scheme | None, weights: RowWeights) -> Scaled:
        """For a caller that keeps no packed bytes, so that a back end may skip them. With None, rows stay BF16."""
        if scheme is None:
            rows = x if source is None else x.index_select(0, source)
            return Scaled(rows, weights.outer_scale.index_select(0, weights.expert))
        return self.gemm_operand(self.quantize(x, scheme), source, weights, x.dtype)

    def activated_operand(
        self, gate_up: Scaled, scheme: Scheme | None, weights: RowWeights, clamp: Clamp | None = None
    ) -> Scaled:
        """Likewise for the second projection."""
        return self.quantized_operand(self.swiglu(gate_up, clamp), None, scheme, weights)

    @abstractmethod
    def packed_weights(
        self, shape: tuple[int, int, int], scheme: Scheme, bf16_inputs: bool = False, is_dense: bool = False
    ) -> PackedWeights:
        """With `bf16_inputs` they multiply unquantized rows, and not those of `gemm_operand`.

        One that `is_dense` is a single matrix on every rank, so a back end may sum its products in another order.
        """

    # Attention

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
        """Multiply by `weight + offset`. Differentiable, and rounded once."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, by_silu: bool) -> Tensor:
        """Multiply a matrix by the sigmoid or the SiLU of `gates`, whose rows may lie apart. Differentiable."""

    @abstractmethod
    def split_heads(
        self, qkv: Tensor, positions: Tensor, rotary: Rotary, as_fp8: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return normalized and rotated queries `[T, V * G, D]` and keys `[T, V, D]`, and values. Differentiable.

        As in Megatron, `qkv` is `[T, V, G + 2, D]`: a key/value head's queries, then its key, then its value. Its
        tokens may lie apart. `as_fp8` rounds keys and values as an FP8 cache would.
        """

    @abstractmethod
    def split_heads_into(
        self, qkv: Tensor, positions: Tensor, rotary: Rotary, keys: Tensor, values: Tensor, slots: Tensor
    ) -> Tensor:
        """Return the queries, and write each token's key and value to its slot, which may be in an FP8 cache."""

    @abstractmethod
    def attention(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> Tensor:
        """Attend causally to keys and values `[slots, V, D]`. Differentiable if not paged.

        An FP8 cache gives the bits that its values would give in BF16.
        """

    @abstractmethod
    def latent_attention(self, q: Tensor, latents: Tensor, rank: int, sequences: Sequences, scale: float) -> Attended:
        """The same with one key `[slots, D]` for all heads, whose first `rank` values are its value too."""

    @abstractmethod
    def attention_gradients(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, sequences: Sequences, softmax: Softmax
    ) -> Sequence[Tensor]:
        """Return those of `q`, `k`, `v` and any sinks, whose attention is `result`. Values may have another size."""

    # Linear attention

    @abstractmethod
    def delta_rule(self, x: Tensor, rule: DeltaRule, sequences: Sequences, state: RecurrentState | None) -> Tensor:
        """Map `[T, inputs]`, whose rows may lie apart, to `[T, heads, value size]`, one token after the other.

        Without a `state` the sequences are whole. With one, it is moved on as `sequences.recurrence` says.
        """

    @abstractmethod
    def delta_rule_gradients(self, grad: Tensor, x: Tensor, rule: DeltaRule, sequences: Sequences) -> Sequence[Tensor]:
        """Return those of `x`, the convolution and `dt_bias`."""

    # Experts

    @abstractmethod
    def route(self, logits: Tensor, count: int, normalize: bool, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return `[T, count]` experts, the best first unless they are `given`, and their differentiable probabilities.

        Ties go to the lower index, which `topk` does not promise. `normalize` makes the probabilities sum to 1.
        """

    @abstractmethod
    def route_by_sigmoid(
        self, logits: Tensor, bias: Tensor, moe: MoE, given: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The same by the rule of `moe.sigmoid`. Ties between groups go to the lower one too."""

    @abstractmethod
    def group_by_expert(self, chosen: Tensor, experts: int) -> ExpertRows:
        """Sort the `[T, k]` choices among `experts`."""

    @abstractmethod
    def add_bias(self, rows: Scaled, bias: Tensor, expert: Tensor) -> Tensor:
        """Return the scaled rows, each plus its expert's row of `bias`, rounded once."""

    @abstractmethod
    def swiglu(self, gate_up: Scaled, clamp: Clamp | None = None) -> Tensor:
        """Map `[R, 2I]`, gate first, to `silu(gate) * up`, or to what `clamp` says."""

    @abstractmethod
    def swiglu_gradient(self, gate_up: Scaled, grad: Tensor, clamp: Clamp | None = None) -> Tensor: ...

    @abstractmethod
    def combine(self, outputs: Scaled, rows: Tensor, probs: Tensor | None = None, onto: Tensor | None = None) -> Tensor:
        """Return `sum_j probs[t, j] * outputs[rows[t, j]]`: in FP32, best expert first. Missing `probs` are 1.

        The sum is rounded, and only then added to any `onto`.
        """

    @abstractmethod
    def combine_gradients(self, values: Tensor, rows: Tensor, probs: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `values` and of `probs`, for outputs without a row scale."""

    # Tokens

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, temperature: Tensor) -> Scores:
        """Sampler and trainer both get their log-probabilities here."""

    @abstractmethod
    def logit_gradient(self, logits: Tensor, rows: ScoreGradients, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def truncate(self, logits: Tensor, temperature: Tensor, rules: Truncation) -> Tensor:
        """Set the logits that top-k and then top-p leave out to -inf, in place. Those that tie with the last one stay.

        A row that `is_listed` then keeps at most `MOST_KEPT`: the highest, and of equal ones the lower tokens. Return
        those rows' tokens in ascending order, as int32 `[T, MOST_KEPT]` with -1 everywhere else.
        """

    @abstractmethod
    def sample(self, logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        """Draw an int64 token for each row. A temperature of 0 takes the most likely one.

        The noise is a function of seed and position, so no batch or preemption changes it. Back ends differ in it.
        """
