"""What every GPU does alike. Under expert parallelism a rank may get no rows, which not every kernel takes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from nvfp4_rl.backends.differentiable import as_attention
from nvfp4_rl.backends.gpu.attention_backward import flash_gradients
from nvfp4_rl.backends.gpu.delta_rule_backward import chunked_gradients
from nvfp4_rl.backends.gpu.packed import HummingWeights
from nvfp4_rl.backends.interface import Backend, PackedWeights
from nvfp4_rl.backends.operands import (
    Attended,
    DeltaRule,
    ExpertRows,
    RecurrentState,
    RowWeights,
    Scaled,
    Sequences,
    Softmax,
)
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.backends.triton import (
    grouped,
    linear,
    logprobs,
    norm,
    operand,
    quantize,
    rotary,
    routing,
    sampling,
    truncation,
    weight_search,
)
from nvfp4_rl.backends.triton.attention import CHUNK, attend, attend_in_shares, most_chunks, most_rows
from nvfp4_rl.backends.triton.combine import combine, combine_gradients
from nvfp4_rl.backends.triton.delta_rule import delta_rule, walk
from nvfp4_rl.backends.triton.dequantize import dequantize, gemm_operand
from nvfp4_rl.backends.triton.elementwise import add_bias, gate
from nvfp4_rl.backends.triton.latent_attention import LatentTiles, attend_to_latents
from nvfp4_rl.backends.triton.linear import MatmulTile
from nvfp4_rl.backends.triton.sigmoid_routing import route_by_sigmoid
from nvfp4_rl.backends.triton.swiglu import swiglu, swiglu_gradient
from nvfp4_rl.families.mixers import LATENT_SCORE_BYTES
from nvfp4_rl.families.spec import Clamp
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme

_FUSED_ROWS = 2048  # the fused kernel quantizes a token once for each of its experts
_FEW_ROWS = 128  # of one sequence and key/value head, as a step with drafts has
_MOST_CHUNK_BYTES = 128 << 20  # a batch that would need more has enough sequences to fill the card


class GPUBackend(Backend):
    """A chip adds its grouped BF16 GEMMs, and says how the other kernels divide their work."""

    logits_at_a_time = 1 << 27  # 512 MiB
    delta_rule_walk = staticmethod(walk)

    # For these, one kernel is both the exact and the fastest.
    dequantize = staticmethod(dequantize)
    rms_norm = staticmethod(norm.rms_norm)
    gate = staticmethod(gate)
    delta_rule_gradients = staticmethod(chunked_gradients)
    split_heads = staticmethod(rotary.split_heads)
    split_heads_into = staticmethod(rotary.split_heads_into)
    route = staticmethod(routing.route)
    route_by_sigmoid = staticmethod(route_by_sigmoid)
    add_bias = staticmethod(add_bias)
    swiglu = staticmethod(swiglu)
    swiglu_gradient = staticmethod(swiglu_gradient)
    combine = staticmethod(combine)
    combine_gradients = staticmethod(combine_gradients)
    score = staticmethod(logprobs.score)
    logit_gradient = staticmethod(logprobs.logit_gradient)
    truncate = staticmethod(truncation.truncate)
    sample = staticmethod(sampling.sample)

    def matmul(self, x: Tensor, weight: Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
        if self.exact:  # cuBLAS picks its order of summation from the batch
            return linear.matmul(x, weight, dtype, onto, self.matmul_tile(len(x), len(weight)))
        product = x @ weight.T if dtype == x.dtype else torch.mm(x, weight.T, out_dtype=dtype)
        return product if onto is None else onto + product

    def matmul_by_head(self, x: Tensor, weights: Tensor) -> Tensor:
        return linear.matmul_by_head(x, weights, self.by_head_tile(len(x)))

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return grad @ weight

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)

    def add_grouped_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor) -> None:
        if len(grad):
            grouped.add_grouped_weight_gradient(total, grad, x, offsets)

    def quantize(self, x: Tensor, scheme: Scheme, runs: int | None = None, profile: Tensor | None = None) -> Quantized:
        # The options of the pretraining recipe have no kernel: the docs promise only reference speed for them.
        if not (len(x) and quantize.has_kernel(scheme)):
            return Reference(self.device).quantize(x, scheme, runs, profile)
        if isinstance(scheme, NVFP4Scheme) and profile is not None:
            return weight_search.quantize(x, scheme, profile)
        return quantize.quantize(x, scheme, runs)

    def gemm_operand(self, q: Quantized, source: Tensor | None, weights: RowWeights, dtype: torch.dtype) -> Scaled:
        return gemm_operand(q, source, weights, dtype)

    def quantized_operand(self, x: Tensor, source: Tensor | None, scheme: Scheme | None, weights: RowWeights) -> Scaled:
        if operand.takes(scheme) and len(weights.expert) <= _FUSED_ROWS:
            return operand.quantized_operand(x, source, scheme, weights, self.packs_operands)
        return super().quantized_operand(x, source, scheme, weights)

    def activated_operand(
        self, gate_up: Scaled, scheme: Scheme | None, weights: RowWeights, clamp: Clamp | None = None
    ) -> Scaled:
        if operand.takes(scheme):
            return operand.activated_operand(gate_up, scheme, weights, self.packs_operands, clamp)
        return super().activated_operand(gate_up, scheme, weights, clamp)

    def packed_weights(
        self, shape: tuple[int, int, int], scheme: Scheme, bf16_inputs: bool = False, is_dense: bool = False
    ) -> PackedWeights:
        return HummingWeights(shape, scheme, self.device, self.packed_schedule)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> Tensor:
        shares = 1 if softmax.window else _attention_shares(q, k, sequences)
        if shares > 1:
            return attend_in_shares(q, k, v, sequences, softmax, shares)
        result = Attended(*attend(q, k, v, sequences, softmax))
        return as_attention(self, result, q, k, v, sequences, softmax) if sequences.pages is None else result.values

    def delta_rule(self, x: Tensor, rule: DeltaRule, sequences: Sequences, state: RecurrentState | None) -> Tensor:
        return delta_rule(x, rule, sequences, state, self.delta_rule_walk)

    def latent_attention(self, q: Tensor, latents: Tensor, rank: int, sequences: Sequences, scale: float) -> Attended:
        tiles = self.latent_tiles(len(q), q.shape[1], rank)
        return attend_to_latents(q, latents, rank, sequences, scale, tiles, LATENT_SCORE_BYTES)

    def attention_gradients(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, sequences: Sequences, softmax: Softmax
    ) -> Sequence[Tensor]:
        return flash_gradients(grad, q, k, v, result, sequences, softmax)

    def group_by_expert(self, chosen: Tensor, experts: int) -> ExpertRows:
        if not len(chosen):
            return Reference(self.device).group_by_expert(chosen, experts)
        return routing.group_by_expert(chosen, experts)

    # In one back end, no tile may change a result's bits.

    @staticmethod
    @abstractmethod
    def matmul_tile(rows: int, columns: int) -> MatmulTile: ...

    @staticmethod
    @abstractmethod
    def by_head_tile(rows: int) -> MatmulTile: ...

    @staticmethod
    @abstractmethod
    def latent_tiles(queries: int, heads: int, rank: int) -> LatentTiles: ...

    @staticmethod
    @abstractmethod
    def packed_schedule(rows_per_expert: int, shape: tuple[int, int, int], scheme: Scheme) -> dict[str, Any]:
        """Return Humming's tuning for weights of that shape."""


def has_few_rows(q: Tensor, k: Tensor, sequences: Sequences) -> bool:
    """Whether it pays to attend to each chunk of keys apart, and to hold FP32 outputs for all of them."""
    chunk_bytes = 4 * q.numel() * cdiv(sequences.most_keys, CHUNK)
    return most_rows(q, k, sequences) <= _FEW_ROWS and chunk_bytes <= _MOST_CHUNK_BYTES


def _attention_shares(q: Tensor, k: Tensor, sequences: Sequences) -> int:
    """Return among how many programs a decoding sequence's chunks are dealt, so that few sequences fill the card."""
    programs = len(sequences.key_lengths) * k.shape[1]
    if sequences.pages is None or programs >= 256 or not (sequences.most_queries == 1 or has_few_rows(q, k, sequences)):
        return 1
    return min(cdiv(1024, programs), most_chunks(sequences.pages))
