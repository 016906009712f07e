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
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention

from nvfp4_rl.patches import cpu_device


def expert_settings(source):
    if source.model_type == "qwen3":
        return {}
    settings = {"num_moe_experts": source.num_local_experts, "moe_ffn_hidden_size": 128}
    if source.model_type != "qwen3_moe":
        settings |= {"moe_layer_freq": [0, 1, 1], "moe_shared_expert_intermediate_size": 128}
        settings |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    return settings


def attention_settings(source):
    if source.model_type != "deepseek_v3":
        return {"num_query_groups": 2, "kv_channels": 32, "add_qkv_bias": source.attention_bias}
    sizes = {"q_lora_rank": 48, "kv_lora_rank": 64, "qk_head_dim": 32, "qk_pos_emb_head_dim": 16, "v_head_dim": 32}
    return sizes | {"rope_type": "rope"}


def stock_model(source, spec_name, layout):
    config_class = MLATransformerConfig if source.model_type == "deepseek_v3" else TransformerConfig
    config = config_class(
        num_layers=source.num_hidden_layers,
        hidden_size=128,
        ffn_hidden_size=128,
        num_attention_heads=4,
        normalization="RMSNorm",
        qk_layernorm=True,
        gated_linear_unit=True,
        add_bias_linear=False,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=spec_name == "te",
        use_cpu_initialization=spec_name != "te",
        **attention_settings(source),
        **expert_settings(source),
        **layout,
    )
    if spec_name == "te":
        model_parallel_cuda_manual_seed(0)
    if config.num_moe_experts:
        spec = get_gpt_decoder_block_spec(config, spec_name == "te", normalization="RMSNorm")
    else:
        spec = get_gpt_layer_local_spec(qk_layernorm=True, normalization="RMSNorm")
    return GPTModel(config, spec, vocab_size=128, max_sequence_length=512, position_embedding_type="none")


def put(parameter, values, axis=None):
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    rank = parallel_state.get_tensor_model_parallel_rank()
    parameter.data.copy_(values if axis is None else values.chunk(ranks, axis)[rank])


def put_mlp(fc1, fc2, gate, up, down):
    put(fc1.view(2, -1, 128), torch.stack([gate, up]), 1)
    put(fc2, down, 1)


def copy_lone_mlp(ours, theirs):
    matrices = (theirs.gate_proj.weight, theirs.up_proj.weight, theirs.down_proj.weight)
    put_mlp(ours.linear_fc1.weight, ours.linear_fc2.weight, *matrices)


def copy_experts(ours, theirs):
    put(ours.router.weight, theirs.gate.weight)
    if hasattr(theirs, "shared_experts"):
        put(ours.router.expert_bias, theirs.gate.e_score_correction_bias)
        copy_lone_mlp(ours.shared_experts, theirs.shared_experts)
    for local, expert in enumerate(ours.local_expert_indices):
        names = ("linear_fc1", "linear_fc2")
        if hasattr(ours.experts, "local_experts"):
            fc1, fc2 = (getattr(ours.experts.local_experts[local], name).weight for name in names)
        else:
            fc1, fc2 = (getattr(getattr(ours.experts, name), f"weight{local}") for name in names)
        put_mlp(fc1, fc2, *theirs.experts.gate_up_proj[expert].chunk(2), theirs.experts.down_proj[expert])


def put_norm(apart, following, values):
    """Transformer Engine's spec fuses a norm into the projection that follows it."""
    put(following.layer_norm_weight if hasattr(following, "layer_norm_weight") else apart.weight, values.weight)


def copy_grouped_attention(ours, theirs):
    parts = (theirs.q_proj, theirs.k_proj, theirs.v_proj)
    put(ours.linear_qkv.weight, torch.cat([p.weight.view(2, -1, 128) for p in parts], 1).flatten(0, 1), 0)
    if theirs.q_proj.bias is not None:
        put(ours.linear_qkv.bias, torch.cat([p.bias.view(2, -1) for p in parts], 1).flatten(), 0)
    put(ours.q_layernorm.weight, theirs.q_norm.weight)
    put(ours.k_layernorm.weight, theirs.k_norm.weight)


def copy_latent_attention(ours, theirs):
    put(ours.linear_q_down_proj.weight, theirs.q_a_proj.weight)
    put_norm(ours.q_layernorm, ours.linear_q_up_proj, theirs.q_a_layernorm)
    put(ours.linear_q_up_proj.weight, theirs.q_b_proj.weight)
    put(ours.linear_kv_down_proj.weight, theirs.kv_a_proj_with_mqa.weight)
    put_norm(ours.kv_layernorm, ours.linear_kv_up_proj, theirs.kv_a_layernorm)
    put(ours.linear_kv_up_proj.weight, theirs.kv_b_proj.weight)


def copy_weights(source, target):
    """Attribute by attribute, so that Megatron alone decides the checkpoint's keys and shards."""
    for ours, table in (
        (target.embedding.word_embeddings, source.model.embed_tokens),
        (target.output_layer, source.lm_head),
    ):
        put(ours.weight, torch.nn.functional.pad(table.weight, (0, 0, 0, 128 - len(table.weight))), 0)
    put(target.decoder.final_layernorm.weight, source.model.norm.weight)
    for layer, theirs in zip(target.decoder.layers, source.model.layers, strict=True):
        attention = layer.self_attention
        put_norm(layer.input_layernorm, getattr(attention, "linear_qkv", None), theirs.input_layernorm)
        if hasattr(attention, "linear_qkv"):
            copy_grouped_attention(attention, theirs.self_attn)
        else:
            copy_latent_attention(attention, theirs.self_attn)
        put(attention.linear_proj.weight, theirs.self_attn.o_proj.weight, 1)
        put_norm(layer.pre_mlp_layernorm, getattr(layer.mlp, "linear_fc1", None), theirs.post_attention_layernorm)
        if hasattr(theirs.mlp, "experts"):
            copy_experts(layer.mlp, theirs.mlp)
        else:
            copy_lone_mlp(layer.mlp, theirs.mlp)


if __name__ == "__main__":
    folder, spec_name, layout = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    if spec_name == "te":
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    else:
        torch.cuda.Stream = object  # the token dispatcher makes one, and nothing here runs it
        torch.cuda.current_device = lambda: "cpu"  # a router puts its bias there
        DotProductAttention.__init__ = lambda self, *_, **__: torch.nn.Module.__init__(self)  # it refuses MLA's sizes
        DotProductAttention.sharded_state_dict = lambda *_, **__: {}  # and has no weights
        cpu_device.apply()
        torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(**layout)
    source = transformers.AutoModelForCausalLM.from_pretrained(folder / "original")
    model = stock_model(source.config, spec_name, layout)
    copy_weights(source, model)
    (folder / "stock").mkdir(exist_ok=True)
    dist_checkpointing.save(model.sharded_state_dict(), str(folder / "stock"))
    torch.distributed.destroy_process_group()
