# Qwen3-235B-A22B with the flagship's data and settings, on 16 nodes of eight 80 GB Hopper GPUs.
# `nvfp4-rl plan` says what it needs: see docs/models.md.
extends: qwen3_moe_nvfp4_rl.yaml
output_dir: runs/qwen3-235b-nvfp4

model: {path: Qwen/Qwen3-235B-A22B}

optimizer: {offload: true}   # so that a sampler fits within one node
rollout: {expert_parallel: 8, speculation: {method: none}}
parallel: {expert: 16, pipeline: 8}
megatron: {num_layers_in_first_pipeline_stage: 11, num_layers_in_last_pipeline_stage: 11}

launch:
  nodes: 16
  env: {OMP_NUM_THREADS: 8}
  slurm: {save_seconds: 1800}   # a checkpoint is 3.3 TB
