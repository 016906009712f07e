"""The mixture of experts: a router, the routed experts, and any shared one.

Megatron's own MoE layer cannot be exact or captured in a graph: its dispatcher waits for the host, its
router's GEMM varies with the batch, and it combines with atomics.
"""

from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from nvfp4_rl.distributed.dispatch import Dispatch
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.experts import Experts
from nvfp4_rl.model.unquantized import Linear


class MixtureOfExperts(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, layer: int, pg_collection: Any) -> None:
        super().__init__(config)
        name = f"decoder.layers.{layer}.mlp"
        self.spec = blueprint.spec.moe
        self.layer = layer
        self.backend = blueprint.backend
        self.expert_group = pg_collection.ep
        self.router = Linear(blueprint, f"{name}.router")
        self.experts = Experts(config, blueprint, f"{name}.experts", pg_collection)
        if self.spec.shared:
            self.own_group = pg_collection.tp
            self.shared_experts = Experts(config, blueprint, f"{name}.shared_experts", pg_collection)
            self.shared_gate = Linear(blueprint, f"{name}.shared_gate")

    def forward(self, x: Tensor, batch: Batch, onto: Tensor | None = None) -> Tensor:
        chosen, probs = self._route(x, batch)
        dispatch = Dispatch(self.backend, chosen, self.spec.experts, self.expert_group)
        if not self.spec.shared:
            return self.experts(x, probs, dispatch, onto=onto)
        routed = self.experts(x, probs, dispatch)
        gate = self.shared_gate(x, torch.float32).double().sigmoid().float()
        all_to_one = Dispatch(self.backend, torch.zeros_like(chosen[:, :1]), 1, self.own_group)
        both = self.shared_experts(x, gate, all_to_one, onto=routed)
        return both if onto is None else onto + both

    def _route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each token's `[T, top_k]` experts, and their weights."""
        logits = self.router(x, torch.float32)
        given = None if batch.routes is None else batch.routes[:, self.layer]
        chosen, probs = self.backend.route(logits, self.spec.top_k, self.spec.normalize_top_k, given)
        if batch.chosen is not None:
            batch.chosen.append(chosen)
        if batch.balance_weight:
            probs = MoEAuxLossAutoScaler.apply(probs, batch.balance_weight * _balance_loss(logits, chosen))
        return chosen, probs


def _balance_loss(logits: Tensor, chosen: Tensor) -> Tensor:
    """The Switch Transformer's: each expert's share of the choices times its mean probability. 1 when even."""
    return logits.softmax(1).mean(0)[chosen].mean() * logits.shape[1]
