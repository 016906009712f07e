# Qwen3-30B-A3B on DAPO-math-17k with 8k-token responses, on two nodes of eight 80 GB Hopper GPUs.
# Add your cluster's settings from a site profile, and try it with `nvfp4-rl rehearse` first: see docs/slurm.md.
extends: precision/nvfp4_rl.yaml
output_dir: runs/qwen3-nvfp4
steps: 3000

model: {path: Qwen/Qwen3-30B-A3B}

data:
  path: BytedTsinghua-SIA/DAPO-Math-17k
  eval_path: BytedTsinghua-SIA/AIME-2024
  chat_template_kwargs: {enable_thinking: true}

algorithm: {name: grpo, clip_low: 0.2, clip_high: 0.28}
optimizer: {lr: 1e-6, betas: [0.9, 0.98], weight_decay: 0.1}

rollout:
  prompts: 32
  samples: 8
  max_tokens: 8192
  speculation: {method: drafter}
  release_memory: true
trainer:
  micro_batch_tokens: 17408   # two full responses, with prompts of up to 512 tokens
  recompute: true
eval: {every: 20, samples: 16, temperature: 1.0, max_tokens: 16384}
parallel: {expert: auto, pipeline: 1}
checkpoint: {every: 50}

launch:
  executor: slurm
  nodes: 2
  processes: 8
  device: cuda
  env: {NCCL_MAX_P2P_NCHANNELS: 16}   # halves the buffers of the experts' all-to-all
  slurm: {save_seconds: 900}   # a checkpoint is 430 GB
