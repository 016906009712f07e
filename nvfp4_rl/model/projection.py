"""One projection of this rank's experts, stacked as `[E, N, K]`: in BF16, quantized, or only packed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from nvfp4_rl.backends import gradients
from nvfp4_rl.backends.differentiable import swiglu
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.operands import Scaled, occupied
from nvfp4_rl.distributed.dispatch import Feed, InPlace
from nvfp4_rl.families.weights import Weight
from nvfp4_rl.model.adaptable import Adaptable, trained_parameters
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.precision.schemes import Quantization, quantization, weighing
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.pretraining import QuantizedBackward


def build_projection(blueprint: Blueprint, name: str, pg_collection: Any) -> "Projection":
    choice = blueprint.plan.choices[name]
    how = quantization(choice.format, blueprint.plan.precision)
    if how is None:
        return Bf16Projection(blueprint, choice.weight, pg_collection)
    if blueprint.packed_only:
        return PackedProjection(blueprint.backend, _local_shape(choice.weight, pg_collection), how)
    return QuantizedProjection(blueprint, choice.weight, pg_collection, how)


class Projection(torch.nn.Module):
    """Each kind maps an input and its `Feed` to `Scaled` rows, sorted by expert."""

    backend: Backend

    def after_swiglu(self, gate_up: Scaled, feed: InPlace) -> Scaled:
        return self(swiglu(self.backend, gate_up), feed)


class PackedProjection(Projection):
    """A sampler's. It keeps no BF16 original, and is given the trainer's bytes."""

    def __init__(self, backend: Backend, shape: tuple[int, int, int], how: Quantization) -> None:
        super().__init__()
        self.backend = backend
        self.quantization = how
        self.packed = backend.packed_weights(shape, how.weights, bf16_inputs=how.activations is None)

    def forward(self, x: Tensor, feed: Feed) -> Scaled:
        x = feed.send(x)
        how = self.quantization
        weights = self.packed.for_rows(feed.layout)
        if how.activations is None:
            operand = weights.unquantized(feed.sort(x))
        elif how.per_token:
            operand = self.backend.quantized_operand(x, feed.source, how.activations, weights)
        else:
            q = self.backend.quantize(x, how.activations, runs=1)
            operand = self.backend.gemm_operand(q, feed.source, weights, x.dtype)
        return self.packed.multiply(operand, feed.layout)

    def after_swiglu(self, gate_up: Scaled, feed: InPlace) -> Scaled:
        how = self.quantization
        if how.activations is None or not how.per_token:
            return super().after_swiglu(gate_up, feed)
        operand = self.backend.activated_operand(gate_up, how.activations, self.packed.for_rows(feed.layout))
        return self.packed.multiply(operand, feed.layout)

    def load(self, parts: Sequence[Tensor]) -> None:
        self.packed.load(formats.from_parts(parts, self.quantization.weights))


class TrainableProjection(Projection, Adaptable, ABC):
    """Holds BF16 weights. A subclass says how to multiply, and which operands the backward uses."""

    def __init__(self, blueprint: Blueprint, weight: Weight, pg_collection: Any) -> None:
        shape = _local_shape(weight, pg_collection)
        super().__init__(blueprint, weight.name, shape, expert_ranks=weight.shape[0] // shape[0])
        self.shape = shape
        self._is_routed = weight.kind == "routed"
        self._pg_collection = pg_collection
        self.input_profile: Tensor | None = None  # for a scale search

    def quantize_as(self, scheme: Scheme) -> Quantized:
        """Each expert has one FP32 scale, so gate and up share theirs."""
        scheme, profile = weighing(scheme, self.input_profile)
        return self.backend.quantize(self.current().data.flatten(0, -2), scheme, self.shape[0], profile)

    def forward(self, x: Tensor, feed: Feed) -> Scaled:
        return Scaled(*_Project.apply(x, self, feed, *trained_parameters(self)))

    @abstractmethod
    def multiply(self, x: Tensor, feed: Feed) -> tuple[Scaled, list[Tensor]]:
        """Return the product, and what `input_rows` is to get as `saved`."""

    @abstractmethod
    def input_gradient(self, grad: Tensor, offsets: Tensor) -> Tensor: ...

    @abstractmethod
    def input_rows(self, saved: Sequence[Tensor], feed: Feed) -> Tensor:
        """Every rank of the expert group must call this: an input that was saved unsent is sent now."""

    def parameter_gradients(self, grad: Tensor, x: Tensor, offsets: Tensor) -> list[Tensor]:
        if self.adapter:
            return self.adapter.gradients(grad, x, offsets)
        total = gradients.accumulator(self.weight)
        self._add_weight_gradient(total.view(self.shape), grad, x, offsets)
        return [gradients.for_autograd(self.weight, total)]

    def _unquantized_product(self, x: Tensor, feed: Feed) -> tuple[Scaled, list[Tensor]]:
        arrived = feed.send(x)
        layout = feed.layout
        weights = self.current().view(self.shape)
        product = self.backend.grouped_matmul(feed.sort(arrived), weights, layout.offsets, layout.usual_rows)
        return Scaled(product), [arrived]

    def _add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor) -> None:
        self.backend.add_grouped_weight_gradient(total, grad, x, offsets)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        if not self._is_routed:
            return _shard(f"{prefix}weight", self.weight.data[0], sharded_offsets, (), self._pg_collection.dp)
        return expert_shards(f"{prefix}weight", self.weight, sharded_offsets, self._pg_collection)


class Bf16Projection(TrainableProjection):
    def multiply(self, x: Tensor, feed: Feed) -> tuple[Scaled, list[Tensor]]:
        return self._unquantized_product(x, feed)

    def input_gradient(self, grad: Tensor, offsets: Tensor) -> Tensor:
        return self.backend.grouped_input_gradient(grad, self.current().data.view(self.shape), offsets)

    def input_rows(self, saved: Sequence[Tensor], feed: Feed) -> Tensor:
        return feed.sort(saved[0])


class QuantizedProjection(TrainableProjection):
    """Gradients pass straight through the quantizers."""

    def __init__(self, blueprint: Blueprint, weight: Weight, pg_collection: Any, how: Quantization) -> None:
        super().__init__(blueprint, weight, pg_collection)
        self.quantization = how
        self.packed = self.backend.packed_weights(self.shape, how.weights, bf16_inputs=how.activations is None)
        self.quantized: Quantized | None = None
        self.is_bypassed = False  # for a forward in BF16, which has no backward

    @property
    def may_be_stale(self) -> bool:
        return super().may_be_stale or self.weight.requires_grad or self.quantized is None

    def current(self) -> Tensor:
        """An adapter is merged anew, since the device keeps only the quantized result."""
        return self.adapter.merge(self.weight.data) if self.adapter else self.weight

    def refresh(self) -> None:
        self.quantized = self.quantize_as(self.quantization.weights)
        self.packed.load(self.quantized)

    def multiply(self, x: Tensor, feed: Feed) -> tuple[Scaled, list[Tensor]]:
        if self.is_bypassed:
            return self._unquantized_product(x, feed)
        how = self.quantization
        weights = self.packed.for_rows(feed.layout)
        if how.activations is None:
            arrived = feed.send(x)
            return self.packed.multiply(weights.unquantized(feed.sort(arrived)), feed.layout), [arrived]
        own = self.backend.quantize(x, how.activations, runs=None if how.per_token else 1)
        q = feed.send_quantized(own, how.activations)
        operand = self.backend.gemm_operand(q, feed.source, weights, x.dtype)
        saved = formats.to_parts(q) if how.backward == "dequantized" else [x]
        return self.packed.multiply(operand, feed.layout), saved

    def input_gradient(self, grad: Tensor, offsets: Tensor) -> Tensor:
        mode = self.quantization.backward
        weights = self.weight.data.view(self.shape)
        if isinstance(mode, QuantizedBackward):
            parts = [mode.input_gradient(grad[rows], weights[expert]) for expert, rows in occupied(offsets)]
            return torch.cat([grad.new_empty(0, self.shape[2]), *parts]).to(grad.dtype)
        if mode == "dequantized":
            assert self.quantized is not None
            weights = self.backend.dequantize(self.quantized, None, weights.dtype).view(self.shape)
        return self.backend.grouped_input_gradient(grad, weights, offsets)

    def input_rows(self, saved: Sequence[Tensor], feed: Feed) -> Tensor:
        if self.quantization.activations is None:
            return feed.sort(saved[0])
        if self.quantization.backward != "dequantized":  # the forward sent only packed bytes
            return feed.sort(feed.send(saved[0]))
        q = formats.from_parts(saved, self.quantization.activations)
        return self.backend.dequantize(q, feed.source, self.weight.dtype)

    def _add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor) -> None:
        mode = self.quantization.backward
        if isinstance(mode, QuantizedBackward):
            for expert, rows in occupied(offsets):
                total[expert] += mode.weight_gradient(grad[rows], x[rows])
        else:
            super()._add_weight_gradient(total, grad, x, offsets)


class _Project(torch.autograd.Function):
    """Quantizing, sending and multiplying share one function, because packed bytes cannot carry a gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, projection: TrainableProjection, feed: Feed, *parameters: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        (values, row_scale), saved = projection.multiply(x, feed)
        ctx.save_for_backward(*saved)
        ctx.projection = projection
        ctx.feed = feed
        if row_scale is not None:
            ctx.mark_non_differentiable(row_scale)
        return values, row_scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        projection = ctx.projection
        feed = ctx.feed
        saved = ctx.saved_tensors  # first, since this may recompute the layer with its collectives
        for_x, _, _, *for_parameters = ctx.needs_input_grad
        grad_x = feed.return_gradient(projection.input_gradient(grad, feed.layout.offsets)) if for_x else None
        grad_parameters = [None] * len(for_parameters)
        if any(for_parameters):
            grad_parameters = projection.parameter_gradients(
                grad, projection.input_rows(saved, feed), feed.layout.offsets
            )
        return grad_x, None, None, *grad_parameters


def expert_shards(key: str, stacked: Tensor, layer_offsets: tuple[Any, ...], pg_collection: Any) -> dict[str, Any]:
    """Describe this rank's routed experts as stock Megatron's checkpoints do."""
    own = (len(layer_offsets), pg_collection.ep.rank(), pg_collection.ep.size())
    return _shard(key, stacked, layer_offsets, (own,), pg_collection.expt_dp)


def _shard(
    key: str, data: Tensor, layer_offsets: tuple[Any, ...], offsets: tuple[Any, ...], replicas: Any
) -> dict[str, Any]:
    shard = ShardedTensor.from_rank_offsets(
        key, data, *layer_offsets, *offsets, replica_id=(0, 0, replicas.rank()), prepend_axis_num=len(layer_offsets)
    )
    return {key: shard}


def _local_shape(weight: Weight, pg_collection: Any) -> tuple[int, int, int]:
    """Every rank has the whole of an MLP that is not routed."""
    experts, outputs, inputs = weight.shape
    return experts // pg_collection.ep.size() if weight.kind == "routed" else experts, outputs, inputs
