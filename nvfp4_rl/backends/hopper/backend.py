"""Hopper's way of doing each operation. Under expert parallelism a rank may get no rows, which no kernel takes."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from nvfp4_rl.backends.hopper.attention import attention
from nvfp4_rl.backends.hopper.packed import HummingWeights
from nvfp4_rl.backends.hopper.tiles import matmul_tile
from nvfp4_rl.backends.interface import Backend, PackedWeights
from nvfp4_rl.backends.operands import ExpertRows, Sequences
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.backends.triton import grouped, linear, logprobs, quantize, rotary, routing, sampling
from nvfp4_rl.backends.triton.combine import combine, combine_gradients
from nvfp4_rl.backends.triton.dequantize import dequantize, gemm_operand
from nvfp4_rl.backends.triton.swiglu import swiglu, swiglu_gradient
from nvfp4_rl.quant.formats import Quantized, Scheme


class Hopper(Backend):
    logits_at_a_time = 1 << 27  # 512 MiB

    # For these, one kernel is both the exact and the fastest.
    dequantize = staticmethod(dequantize)
    gemm_operand = staticmethod(gemm_operand)
    split_heads = staticmethod(rotary.split_heads)
    split_heads_into = staticmethod(rotary.split_heads_into)
    top_experts = staticmethod(routing.top_experts)
    swiglu = staticmethod(swiglu)
    swiglu_gradient = staticmethod(swiglu_gradient)
    combine = staticmethod(combine)
    combine_gradients = staticmethod(combine_gradients)
    score = staticmethod(logprobs.score)
    logit_gradient = staticmethod(logprobs.logit_gradient)
    sample = staticmethod(sampling.sample)

    def matmul(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if self.exact:  # cuBLAS picks its order of summation from the batch
            return linear.matmul(x, weight, dtype, matmul_tile(len(x), len(weight)))
        return x @ weight.T if dtype == x.dtype else torch.mm(x, weight.T, out_dtype=dtype)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return grad @ weight

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)

    def grouped_matmul(self, x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        """PyTorch does not promise that this kernel is exact. On Hopper it is, and the tests hold it to that."""
        if not len(x):
            return x.new_empty(0, weights.shape[1])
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

    def packed_weights(self, shape: tuple[int, int, int], scheme: Scheme) -> PackedWeights:
        return HummingWeights(shape, scheme, self.device)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """PyTorch's fused kernel gives each row its own thread block, whatever the batch."""
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Tensor:
        return attention(q, k, v, sequences, scale, may_split_keys=not self.exact)

    def group_by_expert(self, chosen: Tensor, experts: int) -> ExpertRows:
        if not len(chosen):
            return Reference(self.device).group_by_expert(chosen, experts)
        return routing.group_by_expert(chosen, experts)
