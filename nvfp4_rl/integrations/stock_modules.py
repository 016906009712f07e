"""Our projections, in the slots of stock Megatron's MoE layer and MLP.

A tensor's `_version` is private to PyTorch, and is read only here. `tests/integrations/test_stock_spec.py` notices when
it changes.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel import get_cuda_rng_tracker, get_expert_parallel_rng_tracker_name
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import pad
from torch.optim.optimizer import register_optimizer_step_post_hook

from nvfp4_rl.backends.differentiable import combine
from nvfp4_rl.backends.gradients import mark_expert_parallel
from nvfp4_rl.backends.operands import ExpertRows, Scaled
from nvfp4_rl.distributed.dispatch import Feed, InPlace
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.projection import ExpertProjection, QuantizedProjection, TrainableProjection
from nvfp4_rl.precision.schemes import quantization


class _OptimizerSteps:
    """Counts those of every optimizer in the process. Megatron's write through `.data`, which no tensor notices."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add_one)

    def _add_one(self, *_: Any) -> None:
        self.count += 1


_STEPS = _OptimizerSteps()


class _SelfRefreshing(QuantizedProjection):
    """The host program does not say when weights change, so the first forward after a change quantizes them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._quantized_at: tuple[int, ...] | None = None
        packed = self.packed
        del self.packed
        vars(self)["packed"] = packed  # as a submodule, the host's `bfloat16()` would round its FP32 scales

    def forward(self, x: Tensor, feed: Feed) -> Scaled:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UserError("a CUDA graph would keep the experts' old weights. Leave MLPs out of cuda_graph_modules.")
        if self._quantized_at != self._moment():
            self.refresh()
        return super().forward(x, feed)

    def refresh(self) -> None:
        super().refresh()
        self._quantized_at = self._moment()

    def _moment(self) -> tuple[int, ...]:
        return _STEPS.count, self.weight._version, self.weight.data_ptr()


class RoutedExperts(MegatronModule):
    """Megatron's MoE layer hands it rows that are sorted by expert."""

    def __init__(self, blueprint: Blueprint, name: str, _: int, config: Any, /, pg_collection: Any, **__: Any) -> None:
        super().__init__(config)
        self.backend = blueprint.backend
        self.linear_fc1 = _projection(blueprint, f"{name}.linear_fc1.weight", pg_collection)
        self.linear_fc2 = _projection(blueprint, f"{name}.linear_fc2.weight", pg_collection)
        methods = {self.linear_fc1: config.init_method, self.linear_fc2: config.output_layer_init_method}
        for projection, method in methods.items():
            _initialize(projection.weight, method, config, get_expert_parallel_rng_tracker_name())
            # Beside tensor parallelism whole experts have other replicas than the rest of the model, too.
            mark_expert_parallel(projection.weight, pg_collection.ep.size() > 1 or pg_collection.tp.size() > 1)

    def forward(self, rows: Tensor, rows_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        feed = _sorted_rows(rows_per_expert, rows)
        outputs = self.linear_fc2.after_swiglu(self.linear_fc1(_without_fp16(rows), feed), feed)
        return combine(self.backend, outputs, feed.layout.rows, probs.float()[:, None]).to(rows.dtype), None

    def backward_dw(self) -> None:
        """Megatron may put off the weights' gradients until here. Ours come with the rest of the backward."""

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = super().sharded_state_dict(prefix, *args, **kwargs)
        replace_prefix_for_sharding(state, prefix, f"{prefix}experts.")
        return state


class LoneLinear(torch.nn.Module):
    """One matrix of a shared expert or a dense MLP. Megatron's own module computes the activation between two."""

    _projection: TrainableProjection

    def __init__(
        self, blueprint: Blueprint, name: str, /, *_: int, config: Any, init_method: Any, pg_collection: Any, **__: Any
    ) -> None:
        super().__init__()
        self._tensor_group = pg_collection.tp
        projection = _projection(blueprint, name, pg_collection)
        self.weight = projection.weight = torch.nn.Parameter(projection.weight.data[0])  # in stock Megatron's shape
        vars(self)["_projection"] = projection  # as a submodule, it would give the weight a second name
        mark_expert_parallel(self.weight, False)
        _initialize(self.weight, init_method, config)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        rows = x.flatten(0, -2)
        feed = _sorted_rows(torch.tensor([len(rows)]), rows)
        product = self._projection(_without_fp16(rows), feed)
        ones = rows.new_ones(len(rows), 1, dtype=torch.float32)
        out = combine(self._projection.backend, product, feed.layout.rows, ones)
        return out.to(x.dtype).unflatten(0, x.shape[:-1]), None

    def backward_dw(self) -> None:
        """As in `RoutedExperts`."""

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        groups = {"tp_group": self._tensor_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight}, prefix, {"weight": 0}, sharded_offsets, **groups
        )


def _projection(blueprint: Blueprint, name: str, pg_collection: Any) -> TrainableProjection:
    choice = blueprint.plan.choices[name]
    if how := quantization(choice.format, blueprint.plan.precision):
        return _SelfRefreshing(blueprint, choice.weight, pg_collection, how)
    return ExpertProjection(blueprint, choice.weight, pg_collection)


def _initialize(weight: Tensor, method: Callable[[Tensor], Any], config: Any, *stream_name: str) -> None:
    if config.perform_initialization:
        with get_cuda_rng_tracker().fork(*stream_name) if weight.is_cuda else nullcontext():
            method(weight)


def _sorted_rows(counts: Tensor, rows: Tensor) -> InPlace:
    """The counts may be on the host or on the device. Nothing waits for the latter."""
    offsets = pad(counts.cumsum(0), (1, 0)).int().to(rows.device, non_blocking=True)
    each = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    expert = torch.searchsorted(offsets[1:], each, right=True, out_int32=True)
    return InPlace(ExpertRows(offsets, source=each, expert=expert, rows=each[:, None]))


def _without_fp16(rows: Tensor) -> Tensor:
    """A product of unscaled operands would overflow it."""
    return rows.float() if rows.dtype == torch.float16 else rows
