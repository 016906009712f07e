# The flagship's control: the same job on the same 16 GPUs, with nothing quantized.
extends: [qwen3_moe_nvfp4_rl.yaml, precision/bf16.yaml]
output_dir: runs/qwen3-bf16

rollout: {expert_parallel: 4}   # a whole BF16 sampler has no room beside the trainer
