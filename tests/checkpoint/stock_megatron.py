"""Write a checkpoint with Megatron's own layers, as pretraining would, from a transformers model's weights."""

import json
import sys
from pathlib import Path

from nvfp4_rl.patches import cpu_without_fused

if sys.argv[2] != "te":
    cpu_without_fused.apply()

import torch
import transformers
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from nvfp4_rl.patches import cpu_device


def stock_model(spec_name, layout):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        num_query_groups=2,
        kv_channels=32,
        num_moe_experts=4,
        moe_ffn_hidden_size=128,
        normalization="RMSNorm",
        qk_layernorm=True,
        gated_linear_unit=True,
        add_bias_linear=False,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=spec_name == "te",
        use_cpu_initialization=spec_name != "te",
        **layout,
    )
    if spec_name == "te":
        model_parallel_cuda_manual_seed(0)
        spec = get_gpt_layer_with_transformer_engine_spec(4, moe_grouped_gemm=True, qk_layernorm=True)
    else:
        spec = get_gpt_layer_local_spec(4, moe_grouped_gemm=False, qk_layernorm=True, normalization="RMSNorm")
    return GPTModel(config, spec, vocab_size=128, max_sequence_length=512, position_embedding_type="none")


def copy_weights(source, target):
    """Attribute by attribute, so that Megatron alone decides the checkpoint's keys and shards."""
    tp, tp_rank = (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_tensor_model_parallel_rank(),
    )

    def put(parameter, values, axis=None):
        parameter.data.copy_(values if axis is None else values.chunk(tp, axis)[tp_rank])

    for ours, table in (
        (target.embedding.word_embeddings, source.model.embed_tokens),
        (target.output_layer, source.lm_head),
    ):
        put(ours.weight, torch.nn.functional.pad(table.weight, (0, 0, 0, 128 - len(table.weight))), 0)
    put(target.decoder.final_layernorm.weight, source.model.norm.weight)
    for layer, theirs in zip(target.decoder.layers, source.model.layers, strict=True):
        attention, attn = layer.self_attention, theirs.self_attn
        fused_norm = getattr(attention.linear_qkv, "layer_norm_weight", None)
        put(layer.input_layernorm.weight if fused_norm is None else fused_norm, theirs.input_layernorm.weight)
        qkv = torch.cat([part.weight.view(2, -1, 128) for part in (attn.q_proj, attn.k_proj, attn.v_proj)], 1)
        put(attention.linear_qkv.weight, qkv.flatten(0, 1), 0)
        put(attention.q_layernorm.weight, attn.q_norm.weight)
        put(attention.k_layernorm.weight, attn.k_norm.weight)
        put(attention.linear_proj.weight, attn.o_proj.weight, 1)
        put(layer.pre_mlp_layernorm.weight, theirs.post_attention_layernorm.weight)
        put(layer.mlp.router.weight, theirs.mlp.gate.weight)
        for local, expert in enumerate(layer.mlp.local_expert_indices):
            experts, names = layer.mlp.experts, ("linear_fc1", "linear_fc2")
            if hasattr(experts, "local_experts"):
                fc1, fc2 = (getattr(experts.local_experts[local], name).weight for name in names)
            else:
                fc1, fc2 = (getattr(getattr(experts, name), f"weight{local}") for name in names)
            put(fc1, torch.cat([half.chunk(tp)[tp_rank] for half in theirs.mlp.experts.gate_up_proj[expert].chunk(2)]))
            put(fc2, theirs.mlp.experts.down_proj[expert], 1)


if __name__ == "__main__":
    folder, spec_name, layout = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    if spec_name == "te":
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    else:
        torch.cuda.Stream = object  # the token dispatcher makes one, and nothing here runs it
        cpu_device.apply()
        torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(**layout)
    model = stock_model(spec_name, layout)
    copy_weights(transformers.AutoModelForCausalLM.from_pretrained(folder / "original"), model)
    (folder / "stock").mkdir(exist_ok=True)
    dist_checkpointing.save(model.sharded_state_dict(), str(folder / "stock"))
    torch.distributed.destroy_process_group()
