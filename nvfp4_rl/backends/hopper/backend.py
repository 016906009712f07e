"""Hopper's way of doing each operation. Under expert parallelism a rank may get no rows, which no kernel takes."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from nvfp4_rl.backends.hopper.attention import attention, attention_gradients, latent_attention
from nvfp4_rl.backends.hopper.packed import HummingWeights
from nvfp4_rl.backends.hopper.tiles import by_head_tile, grouped_tile, matmul_tile
from nvfp4_rl.backends.interface import Backend, PackedWeights
from nvfp4_rl.backends.operands import ExpertRows, RowWeights, Scaled
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.backends.triton import grouped, linear, logprobs, norm, operand, quantize, rotary, routing, sampling
from nvfp4_rl.backends.triton.combine import combine, combine_gradients
from nvfp4_rl.backends.triton.dequantize import dequantize, gemm_operand
from nvfp4_rl.backends.triton.sigmoid_routing import route_by_sigmoid
from nvfp4_rl.backends.triton.swiglu import swiglu, swiglu_gradient
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme

_FUSED_ROWS = 2048  # the fused kernel quantizes a token once for each of its experts


class Hopper(Backend):
    logits_at_a_time = 1 << 27  # 512 MiB

    # For these, one kernel is both the exact and the fastest.
    dequantize = staticmethod(dequantize)
    gemm_operand = staticmethod(gemm_operand)
    rms_norm = staticmethod(norm.rms_norm)
    split_heads = staticmethod(rotary.split_heads)
    split_heads_into = staticmethod(rotary.split_heads_into)
    attention = staticmethod(attention)
    latent_attention = staticmethod(latent_attention)
    attention_gradients = staticmethod(attention_gradients)
    route = staticmethod(routing.route)
    route_by_sigmoid = staticmethod(route_by_sigmoid)
    swiglu = staticmethod(swiglu)
    swiglu_gradient = staticmethod(swiglu_gradient)
    combine = staticmethod(combine)
    combine_gradients = staticmethod(combine_gradients)
    score = staticmethod(logprobs.score)
    logit_gradient = staticmethod(logprobs.logit_gradient)
    sample = staticmethod(sampling.sample)

    def matmul(self, x: Tensor, weight: Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
        if self.exact:  # cuBLAS picks its order of summation from the batch
            return linear.matmul(x, weight, dtype, onto, matmul_tile(len(x), len(weight)))
        product = x @ weight.T if dtype == x.dtype else torch.mm(x, weight.T, out_dtype=dtype)
        return product if onto is None else onto + product

    def matmul_by_head(self, x: Tensor, weights: Tensor) -> Tensor:
        return linear.matmul_by_head(x, weights, by_head_tile(len(x)))

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return grad @ weight

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)

    def grouped_matmul(self, x: Tensor, weights: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        """Our kernel for few rows and PyTorch's for many. PyTorch does not promise the same bits: the tests check."""
        if not len(x):
            return x.new_empty(0, weights.shape[1])
        if tile := grouped_tile(usual_rows or len(x), len(weights)):
            return grouped.grouped_matmul(x, weights, offsets, tile)
        return grouped_mm(x, weights.mT, offs=offsets[1:])

    def grouped_input_gradient(self, grad: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        if not len(grad):
            return grad.new_empty(0, weights.shape[2])
        return grouped_mm(grad, weights, offs=offsets[1:])

    def add_grouped_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor) -> None:
        if len(grad):
            grouped.add_grouped_weight_gradient(total, grad, x, offsets)

    def quantize(self, x: Tensor, scheme: Scheme, runs: int | None = None) -> Quantized:
        # The options of the pretraining recipe have no kernel: the docs promise only reference speed for them.
        if len(x) and quantize.has_kernel(scheme):
            return quantize.quantize(x, scheme, runs)
        return Reference(self.device).quantize(x, scheme, runs)

    def quantized_operand(self, x: Tensor, source: Tensor | None, scheme: Scheme, weights: RowWeights) -> Scaled:
        if isinstance(scheme, NVFP4Scheme) and quantize.has_kernel(scheme) and len(weights.expert) <= _FUSED_ROWS:
            return operand.quantized_operand(x, source, scheme, weights)
        return super().quantized_operand(x, source, scheme, weights)

    def activated_operand(self, gate_up: Scaled, scheme: Scheme, weights: RowWeights) -> Scaled:
        if isinstance(scheme, NVFP4Scheme) and quantize.has_kernel(scheme):
            return operand.activated_operand(gate_up, scheme, weights)
        return super().activated_operand(gate_up, scheme, weights)

    def packed_weights(self, shape: tuple[int, int, int], scheme: Scheme) -> PackedWeights:
        return HummingWeights(shape, scheme, self.device)

    def group_by_expert(self, chosen: Tensor, experts: int) -> ExpertRows:
        if not len(chosen):
            return Reference(self.device).group_by_expert(chosen, experts)
        return routing.group_by_expert(chosen, experts)
