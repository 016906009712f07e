"""The same training step on Megatron's own Transformer Engine layers with their fusions, and with our layer spec."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

import nvfp4_rl.te
from benchmarks.models import FOUR_LAYERS, free_memory, spread_routing
from benchmarks.tables import Row
from benchmarks.timing import busy_seconds, wall_seconds
from benchmarks.training import MICRO_BATCHES, TOKENS
from nvfp4_rl.distributed.world import World


def stock_megatron(world: World) -> Iterator[Row]:
    if find_spec("transformer_engine") is None:
        yield {"ms": "not measured: Transformer Engine is not installed"}
        return
    for name, is_ours in {"stock, BF16": False, "layer_spec, all NVFP4": True}.items():
        wall, busy = _step_seconds(world, is_ours)
        free_memory()
        yield {"experts": name, "ms": wall * 1e3, "ms with the GPU busy": busy * 1e3}


def _step_seconds(world: World, is_ours: bool) -> tuple[float, float]:
    model = stock_model(FOUR_LAYERS, is_ours).to(world.device)
    spread_routing(model.embedding.word_embeddings.weight)
    ddp, optimizer = with_stock_optimizer(model)
    batches = torch.randint(FOUR_LAYERS["vocab_size"], (MICRO_BATCHES, 1, TOKENS + 1), device=world.device)

    def step() -> None:
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        for tokens in batches:
            ddp(tokens[:, :-1], None, None, labels=tokens[:, 1:]).mean().backward()
        finalize_model_grads([ddp])
        optimizer.step()

    return wall_seconds(step, 5), busy_seconds(step)


def with_stock_optimizer(model: Any) -> tuple[DistributedDataParallel, Any]:
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    ddp = DistributedDataParallel(model.config, ddp_config, model)
    settings = OptimizerConfig(lr=1e-6, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
    return ddp, get_megatron_optimizer(settings, [ddp], use_gloo_process_groups=False)  # our world has none


def stock_model(config: dict[str, Any], is_ours: bool) -> Any:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    model_parallel_cuda_manual_seed(0)
    fusions = ["apply_rope_fusion", "bias_activation_fusion", "cross_entropy_loss_fusion"]
    fusions += ["moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion"]
    settings = TransformerConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        num_attention_heads=config["num_attention_heads"],
        num_query_groups=config["num_key_value_heads"],
        kv_channels=config["head_dim"],
        num_moe_experts=config["num_experts"],
        moe_router_topk=config["num_experts_per_tok"],
        moe_ffn_hidden_size=config["moe_intermediate_size"],
        moe_token_dispatcher_type="alltoall",
        moe_router_load_balancing_type="none",
        moe_router_dtype="fp32",
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        **dict.fromkeys(fusions, True),
    )
    spec = get_gpt_layer_with_transformer_engine_spec(config["num_experts"], moe_grouped_gemm=True, qk_layernorm=True)
    if is_ours:
        spec = nvfp4_rl.te.layer_spec(settings, overrides=[])
    rope = {"position_embedding_type": "rope", "rotary_base": config["rope_theta"]}
    model = GPTModel(settings, spec, config["vocab_size"], config["max_position_embeddings"], **rope).bfloat16()
    for module in model.modules():  # `gradient_accumulation_fusion`, but for the head, which would need apex
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
    return model
