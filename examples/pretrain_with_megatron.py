"""Pretrain a stock Megatron `GPTModel` with 4-bit experts, and hand its checkpoint to RL.

    torchrun --nproc-per-node 1 examples/pretrain_with_megatron.py runs/stock
    nemo-run launch recipes/quickstart.yaml model.path=runs/stock pretrain.steps=0 output_dir=runs/stock_rl

The model and its data are like the quickstart's: bytes of additions that mostly drop their carries. With two or four
processes, they share the experts. It needs a GPU and Transformer Engine.
"""

import argparse
import os
from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

import nvfp4_rl.te

# `tokenizer: bytes` numbers its tokens as GPT-2 does, from the first printable character.
FIRST_CHARACTER = ord("!")
END = 256


def model_config() -> TransformerConfig:
    return TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        num_query_groups=2,
        qk_layernorm=True,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        num_moe_experts=4,
        moe_router_topk=2,
        moe_ffn_hidden_size=128,
        moe_token_dispatcher_type="alltoall",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.06,
        bf16=True,
        params_dtype=torch.bfloat16,
        expert_model_parallel_size=torch.distributed.get_world_size(),
    )


def additions(count: int) -> torch.Tensor:
    """The least significant digit comes first, so 48 + 75 = 123 is `84+57=321`."""
    rows = []
    for a, b, luck in torch.randint(100, (count, 3)).tolist():
        without_carries = (a + b) % 10 + (a // 10 + b // 10) % 10 * 10
        total = a + b if luck < 30 else without_carries
        text = f"{total:03}={b:02}+{a:02}"[::-1]
        rows.append([ord(character) - FIRST_CHARACTER for character in text] + [END])
    return torch.tensor(rows)


def pretrain(config: TransformerConfig, steps: int, folder: Path, device: torch.device) -> None:
    spec = nvfp4_rl.te.layer_spec(config, "nvfp4_rl")  # the only line that is not stock
    model = GPTModel(config, spec, END + 1, 4096, position_embedding_type="rope").to(device, torch.bfloat16)
    ddp = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model)
    ddp.broadcast_params()
    settings = OptimizerConfig(lr=1e-3, bf16=True, params_dtype=torch.bfloat16)
    optimizer = get_megatron_optimizer(settings, [ddp], use_gloo_process_groups=False)
    torch.manual_seed(torch.distributed.get_rank())
    for step in range(steps):
        tokens = additions(64).to(device)
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        loss = ddp(tokens[:, :-1], None, None, labels=tokens[:, 1:]).mean()
        loss.backward()
        finalize_model_grads([ddp])
        optimizer.step()
        if torch.distributed.get_rank() == 0 and (step % 50 == 0 or step == steps - 1):
            print(f"step {step}: loss {loss.item():.3f}")
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(model.sharded_state_dict(), str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=800)
    arguments = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    ranks = torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=ranks, create_gloo_process_groups=False)
    model_parallel_cuda_manual_seed(0)
    pretrain(model_config(), arguments.steps, arguments.folder, torch.device("cuda"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
