"""The modules that are never quantized. Their attribute names are those of Megatron's checkpoints."""

from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nvfp4_rl.kernels.attention import attention
from nvfp4_rl.kernels.linear import linear
from nvfp4_rl.kernels.norm import rms_norm
from nvfp4_rl.kernels.rotary import Rotary, rotary_table, split_heads, split_heads_into
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint


class Linear(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.exact = blueprint.parameter(outputs, inputs), blueprint.exact

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return linear(x, self.weight, self.exact, dtype)


class Bias(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, size: int) -> None:
        super().__init__()
        self.weight = blueprint.parameter(size)


class RMSNorm(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, size: int) -> None:
        super().__init__()
        self.weight, self.exact = blueprint.parameter(size), blueprint.exact
        self.eps = blueprint.architecture.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.exact)


class SelfAttention(MegatronModule):
    def __init__(self, config: Any, blueprint: Blueprint, layer: int) -> None:
        super().__init__(config)
        model = blueprint.architecture
        self.layer, self.exact, self.eps = layer, blueprint.exact, model.norm_eps
        self.fused_shape = (model.kv_heads, model.heads // model.kv_heads + 2, model.head_size)
        self.scale = model.attention_scale or model.head_size**-0.5
        self.table = rotary_table(model.max_positions, model.head_size, model.rope_theta, blueprint.device)
        self.linear_qkv = Linear(blueprint, model.hidden_size, (model.heads + 2 * model.kv_heads) * model.head_size)
        self.qkv_bias = Bias(blueprint, len(self.linear_qkv.weight)) if model.qkv_bias else None
        self.q_layernorm = RMSNorm(blueprint, model.head_size) if model.qk_norm else None
        self.k_layernorm = RMSNorm(blueprint, model.head_size) if model.qk_norm else None
        self.linear_proj = Linear(blueprint, model.heads * model.head_size, model.hidden_size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.linear_qkv(x)
        qkv = (qkv if self.qkv_bias is None else qkv + self.qkv_bias.weight).unflatten(1, self.fused_shape)
        q_norm, k_norm = (None if norm is None else norm.weight for norm in (self.q_layernorm, self.k_layernorm))
        rotary = Rotary(self.table, q_norm, k_norm, self.eps)
        if batch.cache is None or batch.slots is None:
            q, k, v = split_heads(qkv, batch.positions, rotary, self.exact)
        else:
            k, v = batch.cache[self.layer]
            q = split_heads_into(qkv, batch.positions, rotary, self.exact, k, v, batch.slots)
        return self.linear_proj(attention(q, k, v, batch.sequences, self.scale, self.exact).flatten(1))
