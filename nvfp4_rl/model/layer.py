"""The transformer layer of our Megatron spec."""

from contextlib import nullcontext
from typing import Any, assert_never

import torch
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import BaseTransformerLayer, get_transformer_layer_offset
from torch import Tensor
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from nvfp4_rl.families.mixers import GatedDeltaNet, GroupedAttention, LatentAttention
from nvfp4_rl.families.spec import MixerSpec
from nvfp4_rl.model.attention import SelfAttention
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.delta_net import DeltaNet
from nvfp4_rl.model.experts import LoneExpert
from nvfp4_rl.model.latent_attention import LatentSelfAttention
from nvfp4_rl.model.moe import MixtureOfExperts
from nvfp4_rl.model.stock_names import stock_names
from nvfp4_rl.model.vectors import RMSNorm


class DecoderLayer(MegatronModule, BaseTransformerLayer):
    def __init__(
        self, config: Any, blueprint: Blueprint, layer_number: int, pg_collection: Any, vp_stage: int | None
    ) -> None:
        super().__init__(config)
        self.layer_number = layer_number + get_transformer_layer_offset(config, vp_stage, pg_collection.pp.rank())
        layer = self.layer_number - 1
        self.spec = blueprint.spec.layers[layer]
        self.recompute = blueprint.recompute
        self.offloads_input = blueprint.offloads_inputs
        self.residual_scale = blueprint.spec.residual_scale
        self.input_layernorm = RMSNorm(blueprint, f"decoder.layers.{layer}.input_layernorm")
        self.self_attention = _build_mixer(config, blueprint, layer, self.spec.mixer)  # Megatron's name for it
        self.pre_mlp_layernorm = RMSNorm(blueprint, f"decoder.layers.{layer}.pre_mlp_layernorm")
        self.mlp: MixtureOfExperts | LoneExpert
        if layer in blueprint.spec.routed_layers:
            self.mlp = MixtureOfExperts(config, blueprint, layer, pg_collection)
        else:
            self.mlp = LoneExpert(config, blueprint, f"decoder.layers.{layer}.mlp", pg_collection)

    def forward(self, hidden_states: Tensor, packed_seq_params: Batch, **_: Any) -> tuple[Tensor, None]:
        """Map `[T, 1, H]` to `[T, 1, H]`. Megatron's block passes our batch along as `packed_seq_params`."""
        x = hidden_states.squeeze(1)
        _tap(packed_seq_params, self.layer_number - 1, x)
        if self.recompute and torch.is_grad_enabled():
            # Megatron's recomputation gives no gradients to a layer whose input is frozen.
            with save_on_cpu(pin_memory=True) if self.offloads_input else nullcontext():
                x = checkpoint(self._layer, x, packed_seq_params, use_reentrant=False, preserve_rng_state=False)
        else:
            x = self._layer(x, packed_seq_params)
        _tap(packed_seq_params, self.layer_number, x)
        return x.unsqueeze(1), None

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = super().sharded_state_dict(prefix, *args, **kwargs)
        names = stock_names(self.spec)
        apply_prefix_mapping(state, {prefix + ours: prefix + theirs for ours, theirs in names.items()})
        return state

    def _layer(self, x: Tensor, batch: Batch) -> Tensor:
        state = batch.states[self.layer_number - 1] if batch.states else None
        x = self._add(x, self.self_attention, self.input_layernorm(x), batch, state)
        if isinstance(self.mlp, LoneExpert):
            return self._add(x, self.mlp, self.pre_mlp_layernorm(x))
        return self._add(x, self.mlp, self.pre_mlp_layernorm(x), batch)

    def _add(self, x: Tensor, block: torch.nn.Module, *inputs: object) -> Tensor:
        if self.residual_scale == 1:
            return block(*inputs, onto=x)  # the block's last kernel adds
        return x + block(*inputs) * self.residual_scale


def _tap(batch: Batch, number: int, x: Tensor) -> None:
    if number in batch.taps:
        batch.taps[number] = x.detach()


def _build_mixer(config: Any, blueprint: Blueprint, layer: int, spec: MixerSpec) -> MegatronModule:
    """Return a module with `forward(x, batch, state, onto)`. In the trainer it gets no `state`."""
    match spec:
        case GroupedAttention():
            return SelfAttention(config, blueprint, layer, spec)
        case LatentAttention():
            return LatentSelfAttention(config, blueprint, layer, spec)
        case GatedDeltaNet():
            return DeltaNet(config, blueprint, layer, spec)
    assert_never(spec)
