"""The experts' MLP: two projections, each in the format that the plan gives it."""

from typing import Any

from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nvfp4_rl.backends.differentiable import combine
from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.distributed.dispatch import Dispatch, InPlace
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.projection import build_projection


class Experts(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, name: str, pg_collection: Any) -> None:
        super().__init__(config)
        self.backend = blueprint.backend
        self.linear_fc1 = build_projection(blueprint, f"{name}.linear_fc1.weight", pg_collection)
        self.linear_fc2 = build_projection(blueprint, f"{name}.linear_fc2.weight", pg_collection)

    def forward(self, x: Tensor, probs: Tensor, dispatch: Dispatch, onto: Tensor | None = None) -> Tensor:
        values, row_scale = self.linear_fc2.after_swiglu(self.linear_fc1(x, dispatch), InPlace(dispatch.layout))
        row_scale = None if row_scale is None else dispatch.collect(row_scale)
        return combine(self.backend, Scaled(dispatch.collect(values), row_scale), dispatch.rows, probs, onto)
