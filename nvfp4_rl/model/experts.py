"""The experts' two projections, each in the format that the policy gives it.

A quantized GEMM multiplies unscaled operands and rounds to BF16. It returns that with one FP32 factor per row,
which the next kernel applies. Gradients are those of the scaled product, straight through the quantizer.
"""

from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nvfp4_rl.distributed.dispatch import Dispatch
from nvfp4_rl.kernels import gradients, grouped
from nvfp4_rl.kernels.combine import combine, sum_rows
from nvfp4_rl.kernels.dequantize import dequantize_rows, gemm_operand
from nvfp4_rl.kernels.packed_gemm import PackedWeights
from nvfp4_rl.kernels.quantize import quantize_rows
from nvfp4_rl.kernels.swiglu import swiglu
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.precision.schemes import quantization
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized
from nvfp4_rl.quant.pretraining import QuantizedBackward


class Experts(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, name: str, groups: Any) -> None:
        super().__init__(config)
        self.linear_fc1 = ExpertLinear(blueprint, f"{name}.linear_fc1.weight", groups, takes_tokens=True)
        self.linear_fc2 = ExpertLinear(blueprint, f"{name}.linear_fc2.weight", groups, takes_tokens=False)

    def forward(self, x: Tensor, probs: Tensor, dispatch: Dispatch) -> Tensor:
        values, row_scale = self.linear_fc2(swiglu(*self.linear_fc1(x, dispatch)), dispatch)
        row_scale = None if row_scale is None else dispatch.collect(row_scale)
        return combine(dispatch.collect(values), row_scale, dispatch.rows, probs)


class ExpertLinear(torch.nn.Module):
    """One projection of this rank's experts, stacked as `[E, N, K]`."""

    def __init__(self, blueprint: Blueprint, name: str, groups: Any, takes_tokens: bool) -> None:
        super().__init__()
        choice = blueprint.plan.choices[name]
        experts, outputs, inputs = choice.weight.shape
        self.shared = choice.weight.kind == "shared"  # every rank has the whole of it
        self.shape = (1 if self.shared else experts // groups.ep.size(), outputs, inputs)
        self.groups = groups
        self.takes_tokens = takes_tokens
        self.exact = blueprint.exact
        self.quantization = quantization(choice.format, blueprint.plan.precision)
        self.quantized: Quantized | None = None
        if self.quantization:
            self.packed = PackedWeights(self.shape, self.quantization.weights, blueprint.device)
        if self.quantization and blueprint.packed_only:
            self.register_parameter("weight", None)
        else:
            self.weight = torch.nn.Parameter(blueprint.empty(*self.shape))
            self.weight.allreduce = self.shared or groups.ep.size() == 1  # type: ignore[attr-defined]

    @torch.no_grad()
    def requantize(self) -> None:
        """Bring the quantized weights up to date. Gate and up share their FP32 scale."""
        if self.quantization:
            self.quantized = quantize_rows(self.weight.flatten(0, 1), self.quantization.weights, self.shape[0])
            self.packed.load(self.quantized)

    def forward(self, x: Tensor, dispatch: Dispatch) -> tuple[Tensor, Tensor | None]:
        """Project tokens, or rows that are already sorted by expert. Return the values and their row scale."""
        return _Projection.apply(x, self.weight, self, dispatch)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        if not self.shared:
            return expert_shards(f"{prefix}weight", self.weight, sharded_offsets, self.groups)
        return _shard(f"{prefix}weight", self.weight.data[0], sharded_offsets, (), self.groups.dp)


def expert_shards(key: str, stacked: Tensor, layer_offsets: tuple[Any, ...], groups: Any) -> dict[str, Any]:
    """Describe this rank's routed experts as stock Megatron's checkpoints do."""
    own = (len(layer_offsets), groups.ep.rank(), groups.ep.size())
    return _shard(key, stacked, layer_offsets, (own,), groups.expt_dp)


def _shard(
    key: str, data: Tensor, layer_offsets: tuple[Any, ...], offsets: tuple[Any, ...], replicas: Any
) -> dict[str, Any]:
    place = {"replica_id": (0, 0, replicas.rank()), "prepend_axis_num": len(layer_offsets)}
    return {key: ShardedTensor.from_rank_offsets(key, data, *layer_offsets, *offsets, **place)}


class _Projection(torch.autograd.Function):
    """Quantize, dispatch and GEMM. They share one function because packed bytes cannot carry a gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, linear: ExpertLinear, dispatch: Dispatch
    ) -> tuple[Tensor, Tensor | None]:
        ctx.linear = linear
        ctx.dispatch = dispatch
        how = linear.quantization
        groups = dispatch.groups
        if how is None:
            arrived = dispatch.send(x) if linear.takes_tokens else x
            ctx.save_for_backward(arrived)
            return grouped.grouped_matmul(
                _sorted(arrived, linear, dispatch), weight, groups.offsets, linear.exact
            ), None

        q = quantize_rows(x, how.activations, runs=None if how.per_token else 1)
        if linear.takes_tokens:
            *payload, amax = formats.to_parts(q)
            q = formats.from_parts(
                [dispatch.send(part) for part in (*payload, amax.expand(len(x)).contiguous())], how.activations
            )
        ctx.save_for_backward(*(formats.to_parts(q) if how.backward == "dequantized" else [x]))
        source = groups.source if linear.takes_tokens else None
        rows, row_scale = gemm_operand(q, source, linear.packed.outer_scale, groups.expert, x.dtype)
        ctx.mark_non_differentiable(row_scale)
        return linear.packed(rows, groups.offsets, linear.exact), row_scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        linear = ctx.linear
        dispatch = ctx.dispatch
        saved = ctx.saved_tensors
        offsets = dispatch.groups.offsets
        grad_x = None
        grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _input_gradient(grad, linear, offsets)
            if linear.takes_tokens:
                grad_x = sum_rows(dispatch.collect(grad_x), dispatch.rows)
        if ctx.needs_input_grad[1]:
            total = gradients.accumulator(linear.weight)
            _add_weight_gradient(total, grad, _backward_rows(saved, linear, dispatch), linear, offsets)
            grad_weight = gradients.for_autograd(linear.weight, total)
        return grad_x, grad_weight, None, None


def _sorted(arrived: Tensor, linear: ExpertLinear, dispatch: Dispatch) -> Tensor:
    return arrived.index_select(0, dispatch.groups.source) if linear.takes_tokens else arrived


def _input_gradient(grad: Tensor, linear: ExpertLinear, offsets: Tensor) -> Tensor:
    mode = linear.quantization and linear.quantization.backward
    weights = linear.weight.data
    if isinstance(mode, QuantizedBackward):
        parts = [mode.input_gradient(grad[rows], weights[expert]) for expert, rows in grouped.occupied(offsets)]
        return torch.cat([grad.new_empty(0, linear.shape[2]), *parts]).to(grad.dtype)
    if mode == "dequantized":
        assert linear.quantized is not None
        weights = dequantize_rows(linear.quantized, None, weights.dtype).view(linear.shape)
    return grouped.grouped_input_gradient(grad, weights, offsets)


def _add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, linear: ExpertLinear, offsets: Tensor) -> None:
    if isinstance(mode := linear.quantization and linear.quantization.backward, QuantizedBackward):
        for expert, rows in grouped.occupied(offsets):
            total[expert] += mode.weight_gradient(grad[rows], x[rows])
    else:
        grouped.add_grouped_weight_gradient(total, grad, x, offsets)


def _backward_rows(saved: tuple[Tensor, ...], linear: ExpertLinear, dispatch: Dispatch) -> Tensor:
    how = linear.quantization
    if how is None:
        return _sorted(saved[0], linear, dispatch)
    if how.backward != "dequantized":  # the forward sent only packed bytes
        return _sorted(dispatch.send(saved[0]) if linear.takes_tokens else saved[0], linear, dispatch)
    source = dispatch.groups.source if linear.takes_tokens else None
    return dequantize_rows(formats.from_parts(saved, how.activations), source, linear.weight.dtype)
