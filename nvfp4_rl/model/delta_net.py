"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5.

Trainers usually work on chunks of tokens and samplers on one at a time, and the two round differently. Here every
forward goes token by token, and only the backward works on chunks.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nvfp4_rl.backends.differentiable import delta_rule
from nvfp4_rl.backends.operands import DeltaRule, RecurrentState
from nvfp4_rl.families.mixers import GatedDeltaNet
from nvfp4_rl.model.batch import Batch, Context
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
        assert batch.context or batch.key_rows is None, "sequences cannot share a prefix's recurrence within one pass"
        spec = self.spec
        inputs, gates = self.in_proj(x).split([spec.inputs, spec.heads * spec.value_size], 1)
        rule = DeltaRule(spec, self.conv1d.weight, self.A_log.weight, self.dt_bias.weight)
        if batch.context:
            heads = self._on_a_share_of_the_heads(inputs, rule, batch.context)
        elif state is None:
            heads = delta_rule(self.backend, inputs, rule, batch.sequences)
        else:
            heads = self.backend.delta_rule(inputs, rule, batch.sequences, state)
        return self.out_proj(self.backend.gate(self.out_norm(heads).flatten(1), gates, by_silu=True), onto=onto)

    def _on_a_share_of_the_heads(self, inputs: Tensor, rule: DeltaRule, context: Context) -> Tensor:
        """A recurrence needs whole sequences. So the ranks trade their rows of all heads for all rows of some."""
        group, sequences, places = context
        ranks = group.size()
        arrived = all_to_all(group, rule.input_shares(inputs, ranks).flatten(0, 1))
        heads = delta_rule(self.backend, arrived.index_select(0, places), rule.share(group.rank(), ranks), sequences)
        returned = all_to_all(group, heads.new_zeros(len(arrived), *heads.shape[1:]).index_copy(0, places, heads))
        return torch.cat(returned.chunk(ranks), 1)
