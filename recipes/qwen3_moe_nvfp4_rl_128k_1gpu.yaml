# Responses of 126k tokens on one 80 GB Hopper GPU, by training a low-rank update: see docs/long_contexts.md.
extends: qwen3_moe_nvfp4_rl_1gpu.yaml
output_dir: runs/qwen3-nvfp4-128k-1gpu

model:
  config:
    max_position_embeddings: 131072
    rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}

rollout:
  prompts: 1
  max_tokens: 129024
  cache_tokens: 196608
trainer: {offload_activations: true}
eval: {max_tokens: 129024}
