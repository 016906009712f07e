"""Stock Megatron's local layers, on a GPU or with stand-ins on a CPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig, dot_product_attention
from megatron.core.transformer.moe import token_dispatcher

import nvfp4_rl.te

SETTINGS = {
    "num_layers": 3,
    "hidden_size": 128,
    "ffn_hidden_size": 192,
    "num_attention_heads": 4,
    "normalization": "RMSNorm",
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "moe_layer_freq": [0, 1, 1],
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_dtype": "fp32",
    "moe_router_load_balancing_type": "none",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "init_method_std": 0.1,
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "transformer_impl": "local",
}


def prepare(device, replace=setattr):
    """On a CPU, stand in for the streams and the device that they ask for. `replace` may be a monkeypatch's."""
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        return
    dispatcher = token_dispatcher.MoEAlltoAllTokenDispatcher
    replace(dispatcher, "cuda_dtoh_stream", object())
    replace(dispatcher, "_maybe_dtoh_and_synchronize", _splits_as_lists)
    replace(RotaryEmbedding, "_get_cached_emb", lambda self, length, offset, *_: [self.get_emb(length, offset)])
    no_streams = SimpleNamespace(fork=nullcontext)
    replace(dot_product_attention.tensor_parallel, "get_cuda_rng_tracker", lambda: no_streams)


def _splits_as_lists(dispatcher, _point, counts=None):
    for name in ("input_splits", "output_splits"):
        if torch.is_tensor(splits := getattr(dispatcher, name, None)):
            setattr(dispatcher, name, splits.tolist())
    return counts


def config_for(device, **settings):
    return TransformerConfig(**SETTINGS | {"use_cpu_initialization": device.type == "cpu"} | settings)


def gpt_model(config, device, spec=None, **keys):
    model = GPTModel(config, spec or nvfp4_rl.te.layer_spec(config, **keys), 128, 64, position_embedding_type="rope")
    return model.to(device, config.params_dtype)
