"""The transformer layer of our Megatron spec.

Megatron's own MoE layer cannot be exact or captured in a graph: its dispatcher waits for the host, its
router's GEMM varies with the batch, and it combines with atomics.
"""

from typing import Any

import torch
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.transformer_layer import BaseTransformerLayer, get_transformer_layer_offset
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nvfp4_rl.kernels.routing import top_experts
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.dense import Linear, RMSNorm, SelfAttention
from nvfp4_rl.model.dispatch import Dispatch
from nvfp4_rl.model.experts import Experts

# Where stock Megatron's checkpoints differ from our attribute names.
STOCK_NAMES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "self_attention.qkv_bias.weight": "self_attention.linear_qkv.bias",
    "mlp.experts.": "mlp.experts.experts.",
    "mlp.shared_gate.weight": "mlp.shared_experts.gate_weight",
}


class MoE(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, layer: int, groups: Any) -> None:
        super().__init__(config)
        self.model, self.layer, self.expert_group = blueprint.architecture, layer, groups.ep
        self.router = Linear(blueprint, self.model.hidden_size, self.model.experts)
        self.experts = Experts(config, blueprint, f"decoder.layers.{layer}.mlp.experts", groups)
        if self.model.shared_expert_size:
            self.own_group = groups.tp
            self.shared_experts = Experts(config, blueprint, f"decoder.layers.{layer}.mlp.shared_experts", groups)
            self.shared_gate = Linear(blueprint, self.model.hidden_size, 1)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        logits = self.router(x, torch.float32)
        if batch.routes is None:
            chosen = top_experts(logits.detach(), self.model.top_k)
        else:
            chosen = batch.routes[:, self.layer].long()
        if batch.chosen is not None:
            batch.chosen.append(chosen)
        if self.model.normalize_top_k:
            probs = logits.gather(1, chosen).softmax(1)
        else:
            probs = logits.softmax(1).gather(1, chosen)
        if batch.balance_weight:
            probs = MoEAuxLossAutoScaler.apply(probs, batch.balance_weight * _balance_loss(logits, chosen))
        routed = self.experts(x, probs, Dispatch(chosen, self.model.experts, self.expert_group))
        if not self.model.shared_expert_size:
            return routed
        gate = self.shared_gate(x, torch.float32).double().sigmoid().float()
        return routed + self.shared_experts(x, gate, Dispatch(torch.zeros_like(chosen[:, :1]), 1, self.own_group))


class DecoderLayer(MegatronModule, BaseTransformerLayer):
    def __init__(
        self, config: Any, blueprint: Blueprint, layer_number: int, pg_collection: Any, vp_stage: int | None
    ) -> None:
        super().__init__(config)
        self.layer_number = layer_number + get_transformer_layer_offset(config, vp_stage, pg_collection.pp.rank())
        model, layer = blueprint.architecture, self.layer_number - 1
        self.recompute, self.residual_scale = blueprint.recompute, model.residual_scale
        self.input_layernorm = RMSNorm(blueprint, model.hidden_size)
        self.self_attention = SelfAttention(config, blueprint, layer)
        self.pre_mlp_layernorm = RMSNorm(blueprint, model.hidden_size)
        self.mlp = MoE(config, blueprint, layer, pg_collection)

    def forward(self, hidden_states: Tensor, packed_seq_params: Batch, **_: Any) -> tuple[Tensor, None]:
        """Map `[T, 1, H]` to `[T, 1, H]`. Megatron's block passes our batch along as `packed_seq_params`."""
        x = hidden_states.squeeze(1)
        if self.recompute and torch.is_grad_enabled():
            # Megatron's recomputation gives no gradients to a layer whose input is frozen.
            x = checkpoint(self._layer, x, packed_seq_params, use_reentrant=False, preserve_rng_state=False)
        else:
            x = self._layer(x, packed_seq_params)
        return x.unsqueeze(1), None

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = super().sharded_state_dict(prefix, *args, **kwargs)
        apply_prefix_mapping(state, {prefix + ours: prefix + theirs for ours, theirs in STOCK_NAMES.items()})
        return state

    def _layer(self, x: Tensor, batch: Batch) -> Tensor:
        x = self._add(x, self.self_attention(self.input_layernorm(x), batch))
        return self._add(x, self.mlp(self.pre_mlp_layernorm(x), batch))

    def _add(self, x: Tensor, update: Tensor) -> Tensor:
        return x + (update if self.residual_scale == 1 else update * self.residual_scale)


def _balance_loss(logits: Tensor, chosen: Tensor) -> Tensor:
    """The Switch Transformer's: each expert's share of the choices times its mean probability. 1 when even."""
    return logits.softmax(1).mean(0)[chosen].mean() * logits.shape[1]
