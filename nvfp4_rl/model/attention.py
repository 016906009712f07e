"""Grouped-query attention. The attribute names are those of Megatron's checkpoints."""

from math import prod
from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nvfp4_rl.backends.operands import Rotary, Softmax, rotary_table
from nvfp4_rl.families.mixers import GroupedAttention
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.fp8_linear import build_linear
from nvfp4_rl.model.vectors import Bias, RMSNorm


class SelfAttention(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, layer: int, heads: GroupedAttention) -> None:
        super().__init__(config)
        spec = blueprint.spec
        name = f"decoder.layers.{layer}.self_attention"
        self.backend = blueprint.backend
        self.eps = spec.norm_eps
        self.norm_offset = spec.norm_offset
        self.heads = heads
        self.has_fp8_cache = blueprint.plan.precision.cache == "fp8"
        self.is_bypassed = False  # for a forward in BF16
        self.fused_shape = (heads.kv_heads, heads.heads // heads.kv_heads + 2, heads.head_size)
        self.table = rotary_table(spec.max_positions, heads.head_size, spec.rope, blueprint.device)
        self.span = int(heads.head_size * spec.rope.share)
        self.linear_qkv = build_linear(blueprint, f"{name}.linear_qkv")
        self.qkv_bias = Bias(blueprint, f"{name}.qkv_bias") if heads.qkv_bias else None
        self.q_layernorm = RMSNorm(blueprint, f"{name}.q_layernorm") if heads.qk_norm else None
        self.k_layernorm = RMSNorm(blueprint, f"{name}.k_layernorm") if heads.qk_norm else None
        self.linear_proj = build_linear(blueprint, f"{name}.linear_proj")
        self.proj_bias = Bias(blueprint, f"{name}.proj_bias") if heads.output_bias else None
        self.sinks = Bias(blueprint, f"{name}.sinks") if heads.sinks else None

    def forward(self, x: Tensor, batch: Batch, state: Tensor | None, onto: Tensor | None = None) -> Tensor:
        qkv = self.linear_qkv(x)
        qkv = qkv if self.qkv_bias is None else qkv + self.qkv_bias.weight
        if self.heads.gated:
            qkv, gates = qkv.split([prod(self.fused_shape), self.heads.heads * self.heads.head_size], 1)
            out = self.backend.gate(self._attend(qkv, batch, state), gates, by_silu=False)
        else:
            out = self._attend(qkv, batch, state)
        if self.proj_bias is None:
            return self.linear_proj(out, onto=onto)
        biased = (self.linear_proj(out, torch.float32) + self.proj_bias.weight).to(x.dtype)
        return biased if onto is None else onto + biased

    def _attend(self, qkv: Tensor, batch: Batch, state: Tensor | None) -> Tensor:
        qkv = qkv.unflatten(1, self.fused_shape)
        q_norm, k_norm, sinks = (
            None if each is None else each.weight for each in (self.q_layernorm, self.k_layernorm, self.sinks)
        )
        rotary = Rotary(self.table, self.span, q_norm, k_norm, self.eps, self.norm_offset)
        window = self.heads.window
        sequences, slots = batch.windows if window and batch.windows else (batch.sequences, batch.slots)
        if state is None or slots is None:
            q, k, v = self.backend.split_heads(
                qkv, batch.positions, rotary, self.has_fp8_cache and not self.is_bypassed
            )
            k, v = batch.as_keys(k), batch.as_keys(v)
        else:
            k, v = state
            q = self.backend.split_heads_into(qkv, batch.positions, rotary, k, v, slots)
        return self.backend.attention(q, k, v, sequences, Softmax(self.heads.scale, window, sinks)).flatten(1)
