"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5.

Trainers usually work on chunks of tokens and samplers on one at a time, and the two round differently. Here every
forward goes token by token, and only the backward works on chunks.
"""

from typing import Any

from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nvfp4_rl.backends.differentiable import delta_rule
from nvfp4_rl.backends.operands import DeltaRule, RecurrentState
from nvfp4_rl.families.mixers import GatedDeltaNet
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.fp8_linear import build_linear
from nvfp4_rl.model.vectors import Bias, RMSNorm


class DeltaNet(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, layer: int, spec: GatedDeltaNet) -> None:
        super().__init__(config)
        name = f"decoder.layers.{layer}.self_attention"
        self.spec = spec
        self.backend = blueprint.backend
        self.in_proj = build_linear(blueprint, f"{name}.in_proj")
        self.conv1d = Bias(blueprint, f"{name}.conv1d")
        self.A_log = Bias(blueprint, f"{name}.A_log")
        self.dt_bias = Bias(blueprint, f"{name}.dt_bias")
        self.out_norm = RMSNorm(blueprint, f"{name}.out_norm")
        self.out_proj = build_linear(blueprint, f"{name}.out_proj")

    def forward(self, x: Tensor, batch: Batch, state: RecurrentState | None, onto: Tensor | None = None) -> Tensor:
        assert batch.key_rows is None, "sequences cannot share a prefix's recurrence within one pass"
        spec = self.spec
        inputs, gates = self.in_proj(x).split([spec.inputs, spec.heads * spec.value_size], 1)
        rule = DeltaRule(spec, self.conv1d.weight, self.A_log.weight, self.dt_bias.weight)
        if state is None:
            heads = delta_rule(self.backend, inputs, rule, batch.sequences)
        else:
            heads = self.backend.delta_rule(inputs, rule, batch.sequences, state)
        return self.out_proj(self.backend.gate(self.out_norm(heads).flatten(1), gates, by_silu=True), onto=onto)
