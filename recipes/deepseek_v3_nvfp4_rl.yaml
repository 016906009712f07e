# DeepSeek-V3 with the flagship's data and settings, on 32 nodes of eight 141 GB Hopper GPUs.
# `nvfp4-rl plan` says what it needs: see docs/models.md.
extends: qwen3_moe_nvfp4_rl.yaml
output_dir: runs/deepseek-v3-nvfp4

model: {path: deepseek-ai/DeepSeek-V3}
data: {chat_template_kwargs: null}

optimizer: {offload: true}   # so that a sampler fits within one node
rollout: {expert_parallel: 8, speculation: {method: none}}
parallel: {expert: 16, pipeline: 16}
megatron: {num_layers_in_first_pipeline_stage: 3, num_layers_in_last_pipeline_stage: 2}

launch:
  nodes: 32
  gpu_memory: 139
  env: {OMP_NUM_THREADS: 8}
  slurm: {save_seconds: 1800}   # a checkpoint is 9.4 TB
