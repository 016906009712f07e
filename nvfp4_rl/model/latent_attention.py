"""DeepSeek's latent attention. The attribute names are those of Megatron's checkpoints.

One matrix expands a token's latent to every head's key and value. Its halves can instead be absorbed into the queries
and the outputs, so that the cache holds only latents. The two forms round differently, so every forward is absorbed.
The backward is that of the expanded form, which has less to multiply.
"""

from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nvfp4_rl.backends.differentiable import as_attention
from nvfp4_rl.backends.operands import Attended, Rotary, Softmax, rotary_table
from nvfp4_rl.families.mixers import LatentAttention
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.fp8_linear import build_linear
from nvfp4_rl.model.projection import Linear
from nvfp4_rl.model.vectors import RMSNorm


class LatentSelfAttention(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, layer: int, spec: LatentAttention) -> None:
        super().__init__(config)
        name = f"decoder.layers.{layer}.self_attention"
        self.spec = spec
        self.backend = blueprint.backend
        self.expanded_sizes = [spec.nope_dim, spec.value_size]
        table = rotary_table(blueprint.spec.max_positions, spec.rotary_size, blueprint.spec.rope, blueprint.device)
        self.rotary = Rotary(table, 2 if spec.interleaved else spec.rotary_size, q_norm=None, k_norm=None, eps=0.0)
        if spec.query_rank is None:
            self.linear_q_proj = build_linear(blueprint, f"{name}.linear_q_proj")
        else:
            self.linear_q_down_proj = build_linear(blueprint, f"{name}.linear_q_down_proj")
            self.q_layernorm = RMSNorm(blueprint, f"{name}.q_layernorm", spec.norm_eps)
            self.linear_q_up_proj = build_linear(blueprint, f"{name}.linear_q_up_proj")
        self.linear_kv_down_proj = build_linear(blueprint, f"{name}.linear_kv_down_proj")
        self.kv_layernorm = RMSNorm(blueprint, f"{name}.kv_layernorm", spec.norm_eps)
        self.linear_kv_up_proj = Linear(blueprint, f"{name}.linear_kv_up_proj")
        self.linear_proj = build_linear(blueprint, f"{name}.linear_proj")

    def forward(self, x: Tensor, batch: Batch, state: Tensor | None, onto: Tensor | None = None) -> Tensor:
        spec = self.spec
        queries = self._queries(x).unflatten(1, (spec.heads, -1))
        q_plain, q_rotary = queries.split([spec.nope_dim, spec.rotary_size], 2)
        latent, k_rotary = self.linear_kv_down_proj(x).split([spec.kv_rank, spec.rotary_size], 1)
        latent = self.kv_layernorm(latent)
        q_rotary, k_rotary = self._rotate(q_rotary, k_rotary, batch.positions)
        result = self._absorbed(q_plain, q_rotary, torch.cat([latent, k_rotary[:, 0]], 1), batch, state)
        out = result.values
        if torch.is_grad_enabled():
            k_plain, v = self.linear_kv_up_proj(latent).unflatten(1, (spec.heads, -1)).split(self.expanded_sizes, 2)
            q = torch.cat([q_plain, q_rotary], 2)
            k = torch.cat([k_plain, k_rotary.expand_as(q_rotary)], 2)
            k, v = batch.as_keys(k), batch.as_keys(v)
            out = as_attention(self.backend, result, q, k, v, batch.sequences, Softmax(spec.scale))
        return self.linear_proj(out.flatten(1), onto=onto)

    def _queries(self, x: Tensor) -> Tensor:
        if self.spec.query_rank is None:
            return self.linear_q_proj(x)
        return self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(x)))

    def _rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """As one group of grouped attention, in which the key also stands in for the value."""
        group = torch.cat([q, k[:, None], k[:, None]], 1)
        q, k, _ = self.backend.split_heads(group[:, None], positions, self.rotary)
        return q, k

    @torch.no_grad()
    def _absorbed(
        self, q_plain: Tensor, q_rotary: Tensor, latents: Tensor, batch: Batch, state: Tensor | None
    ) -> Attended:
        spec = self.spec
        if state is None:
            latents = batch.as_keys(latents)
        else:
            cached = state[0, :, 0]
            cached[batch.slots] = latents
            latents = cached
        expansion = self.linear_kv_up_proj.current().unflatten(0, (spec.heads, -1))
        to_keys, to_values = expansion.split(self.expanded_sizes, 1)
        q = torch.cat([self.backend.matmul_by_head(q_plain, to_keys.mT), q_rotary], 2)
        mixed = self.backend.latent_attention(q, latents, spec.kv_rank, batch.sequences, spec.scale)
        return mixed._replace(values=self.backend.matmul_by_head(mixed.values, to_values))
