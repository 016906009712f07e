"""Every matrix within a layer: attention's, a router's, and this rank's experts' in BF16, quantized or only packed.

All that train share one autograd function, and one path to an adapter.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from nvfp4_rl.backends import gradients
from nvfp4_rl.backends.differentiable import swiglu
from nvfp4_rl.backends.interface import Backend, PackedWeights
from nvfp4_rl.backends.operands import Scaled, occupied
from nvfp4_rl.backends.products import quantized_product
from nvfp4_rl.distributed.dispatch import Feed, InPlace
from nvfp4_rl.families.spec import Clamp
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.adapter import Adapter, base_on_the_host
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.precision.schemes import Quantization, quantization, weighing
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.pretraining import QuantizedBackward


def build_projection(blueprint: Blueprint, name: str, pg_collection: Any) -> "Projection":
    choice = blueprint.plan.choices[name]
    how = quantization(choice.format, blueprint.plan.precision)
    if how is None:
        return ExpertProjection(blueprint, choice.weight, pg_collection)
    if blueprint.packed_only:
        return PackedProjection(blueprint.backend, choice.weight, pg_collection, how)
    return QuantizedProjection(blueprint, choice.weight, pg_collection, how)


def current_weight(module: Any) -> Tensor:
    """Return the policy's BF16 values of any module of `named_weights`."""
    return (module.current() if isinstance(module, TrainableProjection) else module.weight).data


def trained_parameters(module: Any) -> list[torch.nn.Parameter]:
    """Return those of its parameters that get a gradient, unless they are frozen."""
    adapter = module.adapter if isinstance(module, TrainableProjection) else None
    return [adapter.lora_a, adapter.lora_b] if adapter else [module.weight]


class Projection(torch.nn.Module):
    """Maps an input to `Scaled` rows. A `Feed` brings experts their rows, and the result is sorted by expert."""

    backend: Backend

    def after_swiglu(self, gate_up: Scaled, feed: InPlace, clamp: Clamp | None = None) -> Scaled:
        return self(swiglu(self.backend, gate_up, clamp), feed)


class Packed(torch.nn.Module, ABC):
    """A sampler's quantized matrix. It keeps no BF16 original, and can borrow the trainer's `packed`."""

    packed: Any

    @abstractmethod
    def load(self, parts: Sequence[Tensor]) -> None:
        """Take what the trainer sends."""


class PackedProjection(Projection, Packed):
    """It is given the trainer's bytes."""

    def __init__(self, backend: Backend, weight: Weight, pg_collection: Any, how: Quantization) -> None:
        super().__init__()
        self.backend = backend
        self.quantization = how
        self.packed = _packed_weights(backend, weight, pg_collection, how)

    def forward(self, x: Tensor, feed: Feed) -> Scaled:
        return quantized_product(self.backend, feed.send(x), feed.source, feed.layout, self.packed, self.quantization)

    def after_swiglu(self, gate_up: Scaled, feed: InPlace, clamp: Clamp | None = None) -> Scaled:
        how = self.quantization
        if how.activations and not how.per_token:
            return super().after_swiglu(gate_up, feed, clamp)
        operand = self.backend.activated_operand(gate_up, how.activations, self.packed.for_rows(feed.layout), clamp)
        return self.packed.multiply(operand, feed.layout)

    def load(self, parts: Sequence[Tensor]) -> None:
        self.packed.load(formats.from_parts(parts, self.quantization.weights))


class TrainableProjection[Call](Projection, ABC):
    """Holds BF16 weights, which train whole or by an `adapter`. Then `weight` is its frozen base, in host memory.

    A subclass says how to multiply, and which operands the backward uses. `Call` is a call's other argument.
    """

    def __init__(self, blueprint: Blueprint, weight: Weight, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.backend = blueprint.backend
        self.shape = shape
        expert_ranks = weight.shape[0] // shape[0]
        factors = blueprint.adapters.get(weight.name)
        self.adapter = Adapter(blueprint, factors, expert_ranks) if factors else None
        self.weight = base_on_the_host(blueprint, shape) if factors else torch.nn.Parameter(blueprint.empty(*shape))
        self._merged: Tensor | None = None
        gradients.mark_expert_parallel(self.weight, expert_ranks > 1)

    @property
    def may_be_stale(self) -> bool:
        return self.adapter is not None

    def current(self) -> Tensor:
        """Return the policy's BF16 weights on the device."""
        if self.adapter is None:
            return self.weight
        assert self._merged is not None, "the model has not been refreshed"
        return self._merged

    def refresh(self) -> None:
        """Make what the forward reads. It keeps its address, since a sampler's graphs may use it."""
        if self.adapter:
            self._merged = self.adapter.merge(self.weight.data, self._merged)

    def project(self, x: Tensor, call: Call, onto: Tensor | None = None) -> Scaled:
        return Scaled(*_Project.apply(x, onto, self, call, *trained_parameters(self)))

    def parameter_gradients(self, grad: Tensor, saved: Sequence[Tensor], call: Call, /) -> list[Tensor]:
        x, offsets = self.input_rows(saved, call)
        if self.adapter:
            return self.adapter.gradients(grad, x, offsets)
        total = gradients.accumulator(self.weight)
        self.add_weight_gradient(total.view(self.shape), grad, x, call)
        return [gradients.for_autograd(self.weight, total)]

    @abstractmethod
    def multiply(self, x: Tensor, call: Call, onto: Tensor | None, /) -> tuple[Scaled, list[Tensor]]:
        """Return the product, and what `input_rows` is to get as `saved`. Only a `Linear` adds it `onto` something."""

    @abstractmethod
    def input_gradient(self, grad: Tensor, call: Call, /) -> Tensor: ...

    @abstractmethod
    def input_rows(self, saved: Sequence[Tensor], call: Call, /) -> tuple[Tensor, Tensor | None]:
        """Return the rows that were multiplied, and where each expert's begin, if there are experts."""

    @abstractmethod
    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, call: Call, /) -> None: ...


class Linear(TrainableProjection[torch.dtype]):
    """One BF16 matrix that all rows meet, so a call brings only the product's dtype. `name` is the module's."""

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        weight = blueprint.plan.choices[f"{name}.weight"].weight
        super().__init__(blueprint, weight, weight.shape)

    def forward(self, x: Tensor, dtype: torch.dtype | None = None, onto: Tensor | None = None) -> Tensor:
        return self.project(x, dtype or x.dtype, onto).values

    def multiply(self, x: Tensor, dtype: torch.dtype, onto: Tensor | None) -> tuple[Scaled, list[Tensor]]:
        return Scaled(self.backend.matmul(x, self.current(), dtype, onto)), [x]

    def input_gradient(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        return self.backend.input_gradient(grad, self.current())

    def input_rows(self, saved: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, None]:
        return saved[0], None

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, dtype: torch.dtype) -> None:
        self.backend.add_weight_gradient(total, grad, x)


class ExpertProjection(TrainableProjection[Feed]):
    """A matrix for each of this rank's experts, as `[E, N, K]`."""

    def __init__(self, blueprint: Blueprint, weight: Weight, pg_collection: Any) -> None:
        super().__init__(blueprint, weight, _local_shape(weight, pg_collection))
        self._is_routed = weight.is_routed
        self._pg_collection = pg_collection
        self.input_profile: Tensor | None = None  # for a scale search

    def quantize_as(self, scheme: Scheme) -> Quantized:
        """Quantize the weights. Each expert has one FP32 scale, so gate and up share theirs."""
        scheme, profile = weighing(scheme, self.input_profile)
        return self.backend.quantize(self.current().data.flatten(0, -2), scheme, self.shape[0], profile)

    def forward(self, x: Tensor, feed: Feed) -> Scaled:
        return self.project(x, feed)

    def multiply(self, x: Tensor, feed: Feed, onto: Tensor | None) -> tuple[Scaled, list[Tensor]]:
        arrived = feed.send(x)
        weights = self.current().view(self.shape)
        product = self.backend.grouped_matmul(feed.sort(arrived), weights, feed.layout.offsets, feed.layout.usual_rows)
        return Scaled(product), [arrived]

    def input_gradient(self, grad: Tensor, feed: Feed) -> Tensor:
        return feed.return_gradient(self._row_gradients(grad, feed.layout.offsets))

    def input_rows(self, saved: Sequence[Tensor], feed: Feed) -> tuple[Tensor, Tensor]:
        return feed.sort(saved[0]), feed.layout.offsets

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, feed: Feed) -> None:
        self.backend.add_grouped_weight_gradient(total, grad, x, feed.layout.offsets)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        if not self._is_routed:
            return _shard(f"{prefix}weight", self.weight.data[0], sharded_offsets, (), self._pg_collection.dp)
        return expert_shards(f"{prefix}weight", self.weight, sharded_offsets, self._pg_collection)

    def _row_gradients(self, grad: Tensor, offsets: Tensor) -> Tensor:
        return self.backend.grouped_input_gradient(grad, self.current().data.view(self.shape), offsets)


class Requantized[Call](TrainableProjection[Call]):
    """One whose `refresh` quantizes its weights. Gradients pass straight through the quantizers."""

    quantized: Quantized | None = None
    is_bypassed = False  # for a forward in BF16, which has no backward

    @property
    def may_be_stale(self) -> bool:
        return super().may_be_stale or self.weight.requires_grad or self.quantized is None

    def current(self) -> Tensor:
        """An adapter is merged anew, since the device keeps only the quantized result."""
        return self.adapter.merge(self.weight.data) if self.adapter else self.weight

    def keep_only_packed(self) -> None:
        self.weight.data = self.weight.new_empty(0)
        self.quantized = None


class QuantizedProjection(Requantized[Feed], ExpertProjection):
    """The experts' matrices, with quantized operands."""

    def __init__(self, blueprint: Blueprint, weight: Weight, pg_collection: Any, how: Quantization) -> None:
        super().__init__(blueprint, weight, pg_collection)
        self.quantization = how
        self.packed = _packed_weights(self.backend, weight, pg_collection, how)

    def refresh(self) -> None:
        self.quantized = self.quantize_as(self.quantization.weights)
        self.packed.load(self.quantized)

    def release(self) -> None:
        """Free what `refresh` made. The next forward makes it again."""
        self.quantized = None
        self.packed.release()

    def quantize_as_trained(self) -> Quantized:
        return self.quantized or self.quantize_as(self.quantization.weights)

    def multiply(self, x: Tensor, feed: Feed, onto: Tensor | None) -> tuple[Scaled, list[Tensor]]:
        if self.is_bypassed:
            return super().multiply(x, feed, onto)
        if self.packed.is_released:
            self.refresh()
        how = self.quantization
        sent: Tensor | Quantized
        if how.activations is None:
            sent = feed.send(x)
            saved = [sent]
        else:  # the packed bytes travel, and the backward reads them
            own = self.backend.quantize(x, how.activations, runs=None if how.per_token else 1)
            sent = feed.send_quantized(own, how.activations)
            saved = formats.to_parts(sent) if how.backward == "dequantized" else [x]
        return quantized_product(self.backend, sent, feed.source, feed.layout, self.packed, how, x.dtype), saved

    def input_rows(self, saved: Sequence[Tensor], feed: Feed) -> tuple[Tensor, Tensor]:
        """Return the rows in BF16. An input that was saved unsent is sent now, so every expert rank must call this."""
        how = self.quantization
        if how.activations is None:
            return super().input_rows(saved, feed)
        if how.backward != "dequantized":
            return super().input_rows([feed.send(saved[0])], feed)
        q = formats.from_parts(saved, how.activations)
        return self.backend.dequantize(q, feed.source, self.weight.dtype), feed.layout.offsets

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, feed: Feed) -> None:
        mode = self.quantization.backward
        if isinstance(mode, QuantizedBackward):
            for expert, rows in occupied(feed.layout.offsets):
                total[expert] += mode.weight_gradient(grad[rows], x[rows])
        else:
            super().add_weight_gradient(total, grad, x, feed)

    def _row_gradients(self, grad: Tensor, offsets: Tensor) -> Tensor:
        mode = self.quantization.backward
        weights = self.weight.data.view(self.shape)
        if isinstance(mode, QuantizedBackward):
            parts = [mode.input_gradient(grad[rows], weights[expert]) for expert, rows in occupied(offsets)]
            return torch.cat([grad.new_empty(0, self.shape[2]), *parts]).to(grad.dtype)
        if mode == "dequantized":
            assert self.quantized is not None
            weights = self.backend.dequantize(self.quantized, None, weights.dtype).view(self.shape)
        return self.backend.grouped_input_gradient(grad, weights, offsets)


class _Project(torch.autograd.Function):
    """Quantizing, sending and multiplying share one function, because packed bytes cannot carry a gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, onto: Tensor | None, projection: TrainableProjection, call: Any, *parameters: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        (values, row_scale), saved = projection.multiply(x, call, onto)
        ctx.save_for_backward(*saved)
        ctx.projection = projection
        ctx.call = call
        ctx.dtype = x.dtype
        if row_scale is not None:
            ctx.mark_non_differentiable(row_scale)
        return values, row_scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        projection = ctx.projection
        saved = ctx.saved_tensors  # first, since this may recompute the layer with its collectives
        for_x, for_onto, _, _, *for_parameters = ctx.needs_input_grad
        rounded = grad.to(ctx.dtype)
        grad_x = projection.input_gradient(rounded, ctx.call) if for_x else None
        grad_parameters = [None] * len(for_parameters)
        if any(for_parameters):
            grad_parameters = projection.parameter_gradients(rounded, saved, ctx.call)
        return grad_x, grad if for_onto else None, None, None, *grad_parameters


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


def _packed_weights(backend: Backend, weight: Weight, pg_collection: Any, how: Quantization) -> PackedWeights:
    shape = _local_shape(weight, pg_collection)
    return backend.packed_weights(shape, how.weights, how.activations is None, is_dense=not weight.is_routed)


def _local_shape(weight: Weight, pg_collection: Any) -> tuple[int, int, int]:
    """Every rank has the whole of an MLP that is not routed."""
    experts, outputs, inputs = weight.shape
    return experts // pg_collection.ep.size() if weight.is_routed else experts, outputs, inputs
