"""The mixture of experts: a router, the routed experts, and any shared one.

Megatron's own MoE layer cannot be exact or captured in a graph: its dispatcher waits for the host, its
router's GEMM varies with the batch, and it combines with atomics.
"""

from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.nn.functional import normalize

from nvfp4_rl.distributed.dispatch import Dispatch, FixedDispatch
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.experts import Experts, LoneExpert
from nvfp4_rl.model.projection import Linear
from nvfp4_rl.model.vectors import Bias


class MixtureOfExperts(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, layer: int, pg_collection: Any) -> None:
        super().__init__(config)
        name = f"decoder.layers.{layer}.mlp"
        assert blueprint.spec.moe
        self.spec = blueprint.spec.moe
        self.place_among_routed = blueprint.spec.routed_layers.index(layer)
        self.backend = blueprint.backend
        self.expert_group = pg_collection.ep
        self.router = Linear(blueprint, f"{name}.router")
        if self.spec.sigmoid:
            self.choice_bias = Bias(blueprint, f"{name}.choice_bias")
        self.router_bias = Bias(blueprint, f"{name}.router_bias") if self.spec.biased else None
        self.experts = Experts(config, blueprint, f"{name}.experts", pg_collection, self.spec)
        if shared := self.spec.shared:
            self.shared_experts = LoneExpert(config, blueprint, f"{name}.shared_experts", pg_collection)
            self.shared_gate = Linear(blueprint, f"{name}.shared_gate") if shared.gated else None

    def forward(self, x: Tensor, batch: Batch, onto: Tensor | None = None) -> Tensor:
        chosen, probs = self._route(x, batch)
        kind = FixedDispatch if batch.fixed_size and self.expert_group.size() > 1 else Dispatch
        dispatch = kind(self.backend, chosen, self.spec.experts, self.expert_group)
        if not self.spec.shared:
            return self.experts(x, probs, dispatch, onto=onto)
        routed = self.experts(x, probs, dispatch)
        gate = self.shared_gate(x, torch.float32) if self.shared_gate else None
        both = self.shared_experts(x, gate, onto=routed)
        return both if onto is None else onto + both

    def _route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each token's `[T, top_k]` experts, and their weights."""
        logits = self.router(x, torch.float32)
        logits = logits if self.router_bias is None else logits + self.router_bias.weight
        given = None if batch.routes is None else batch.routes[:, self.place_among_routed]
        if self.spec.sigmoid:
            chosen, probs = self.backend.route_by_sigmoid(logits, self.choice_bias.weight, self.spec, given)
        else:
            chosen, probs = self.backend.route(logits, self.spec.top_k, self.spec.normalize_top_k, given)
        if batch.chosen is not None:
            batch.chosen.append(chosen)
        if batch.balance_weight:
            probs = MoEAuxLossAutoScaler.apply(probs, batch.balance_weight * self._balance_loss(logits, chosen))
        return chosen, probs

    def _balance_loss(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """The Switch Transformer's: each expert's share of the choices times its mean probability. 1 when even."""
        probs = normalize(logits.sigmoid(), p=1) if self.spec.sigmoid else logits.softmax(1)
        return probs.mean(0)[chosen].mean() * logits.shape[1]
