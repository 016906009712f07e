"""The trainer's model on the Transformer Engine spec. It has the same weights and checkpoints, and is not exact."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from nvfp4_rl.families.mixers import GroupedAttention
from nvfp4_rl.integrations.stock_spec import block_spec
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel


class TELanguageModel(LanguageModel):
    shares_prefixes = False

    def __init__(self, blueprint: Blueprint, pg_collection: Any, settings: Mapping[str, Any] | None = None) -> None:
        spec = blueprint.spec
        model_parallel_cuda_manual_seed(0)  # stock layers ask for the streams even without dropout
        super().__init__(blueprint, pg_collection, _stock_settings(blueprint) | dict(settings or {}))
        self.rotary = RotaryEmbedding(
            self.config.kv_channels, 1.0, rotary_base=spec.rope.theta, cp_group=pg_collection.cp
        )
        self.to(blueprint.device)  # stock routers start on the CPU

    def forward(self, batch: Batch) -> Tensor:
        embedded = None
        starts = batch.sequences.query_starts
        longest = batch.sequences.most_queries
        if self.pre_process:
            embedded = self.embedding(batch.tokens[None], position_ids=None)
            if self.blueprint.recompute:  # Megatron's gives no gradients above a frozen input
                embedded.requires_grad_()
        packing = PackedSeqParams(
            qkv_format="thd", cu_seqlens_q=starts, cu_seqlens_kv=starts, max_seqlen_q=longest, max_seqlen_kv=longest
        )
        angles = self.rotary(longest, packed_seq=True)
        return self.decoder(embedded, attention_mask=None, rotary_pos_emb=angles, packed_seq_params=packing)

    @staticmethod
    def _block_spec(blueprint: Blueprint, config: Any, stage: int) -> Any:
        return block_spec(config, blueprint)

    def _weighted_modules(self) -> Iterator[tuple[str, Any]]:
        yield from super()._weighted_modules()
        for number, layer in enumerate(self.decoder.layers):
            fused_norm = layer.self_attention.linear_qkv.layer_norm_weight
            yield f"decoder.layers.{number}.input_layernorm", SimpleNamespace(weight=fused_norm)


def _stock_settings(blueprint: Blueprint) -> dict[str, Any]:
    spec = blueprint.spec
    [attention] = spec.mixers
    assert spec.moe and isinstance(attention, GroupedAttention)
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return (recompute if blueprint.recompute else {}) | {
        "num_query_groups": attention.kv_heads,
        "kv_channels": attention.head_size,
        "qk_layernorm": attention.qk_norm,
        "normalization": "RMSNorm",
        "layernorm_epsilon": spec.norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "apply_rope_fusion": True,
        "moe_router_topk": spec.moe.top_k,
        "moe_router_pre_softmax": not spec.moe.normalize_top_k,
        "moe_router_load_balancing_type": "none",
    }
