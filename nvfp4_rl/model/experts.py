"""The experts' MLP: two projections, each in the format that the plan gives it."""

from functools import cache
from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nvfp4_rl.backends.differentiable import add_bias, combine
from nvfp4_rl.backends.gradients import mark_expert_parallel
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.operands import ExpertRows, Scaled
from nvfp4_rl.distributed.dispatch import Dispatch, Feed, InPlace
from nvfp4_rl.families.spec import MoE
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.projection import build_projection, expert_shards

_MOST_KEPT_TOKENS = 512


class _MLP(MegatronModule):
    def __init__(
        self, config: Any, blueprint: Blueprint, name: str, pg_collection: Any, moe: MoE | None = None
    ) -> None:
        super().__init__(config)
        self.backend = blueprint.backend
        self.own_group = pg_collection.tp
        self.clamp = moe.clamp if moe else None
        self.linear_fc1 = build_projection(blueprint, f"{name}.linear_fc1.weight", pg_collection)
        self.linear_fc2 = build_projection(blueprint, f"{name}.linear_fc2.weight", pg_collection)
        self.linear_fc1_bias, self.linear_fc2_bias = (
            _ExpertBias(blueprint, f"{name}.linear_fc{number}_bias", pg_collection) if moe and moe.biased else None
            for number in (1, 2)
        )

    def _run(self, x: Tensor, probs: Tensor, feed: Feed, dispatch: Dispatch, onto: Tensor | None) -> Tensor:
        layout = dispatch.layout
        gate_up = self.linear_fc1(x, feed)
        gate_up = self.linear_fc1_bias(gate_up, layout) if self.linear_fc1_bias else gate_up
        outputs = self.linear_fc2.after_swiglu(gate_up, InPlace(layout), self.clamp)
        values, row_scale = self.linear_fc2_bias(outputs, layout) if self.linear_fc2_bias else outputs
        row_scale = None if row_scale is None else dispatch.collect(row_scale)
        return combine(self.backend, Scaled(dispatch.collect(values), row_scale), dispatch.rows, probs, onto)


class _ExpertBias(torch.nn.Module):
    """A row for each of this rank's experts."""

    def __init__(self, blueprint: Blueprint, name: str, pg_collection: Any) -> None:
        super().__init__()
        experts, outputs = blueprint.plan.choices[f"{name}.weight"].weight.shape
        self.weight = torch.nn.Parameter(blueprint.empty(experts // pg_collection.ep.size(), outputs))
        mark_expert_parallel(self.weight, pg_collection.ep.size() > 1)
        self._backend = blueprint.backend
        self._pg_collection = pg_collection

    def forward(self, rows: Scaled, layout: ExpertRows) -> Scaled:
        return Scaled(add_bias(self._backend, rows, self.weight, layout.expert))

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        return expert_shards(f"{prefix}weight", self.weight, sharded_offsets, self._pg_collection)


class Experts(_MLP):
    def forward(self, x: Tensor, probs: Tensor, dispatch: Dispatch, onto: Tensor | None = None) -> Tensor:
        return self._run(x, probs, dispatch, dispatch, onto)


class LoneExpert(_MLP):
    """A dense MLP or a shared expert. Every token passes through it, on its own rank."""

    def forward(self, x: Tensor, gate: Tensor | None = None, onto: Tensor | None = None) -> Tensor:
        """Each token's output is multiplied by the sigmoid of any `gate`."""
        plan = _kept_plan if len(x) <= _MOST_KEPT_TOKENS else _plan
        everyone, ones = plan(self.backend, self.own_group, len(x))
        probs = ones if gate is None else self.backend.gate(ones, gate, by_silu=False)
        return self._run(x, probs, InPlace(everyone.layout), everyone, onto)


def _plan(backend: Backend, group: Any, tokens: int) -> tuple[Dispatch, Tensor]:
    """Send every token to the one expert, with a weight of 1."""
    chosen = torch.zeros(tokens, 1, dtype=torch.int64, device=backend.device)
    return Dispatch(backend, chosen, 1, group), torch.ones(tokens, 1, device=backend.device)


_kept_plan = cache(_plan)  # which saves a decoding layer three launches. Graphs read these, so none may be dropped
