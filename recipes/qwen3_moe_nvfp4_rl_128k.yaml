# The flagship with responses of 126k tokens, on four nodes of eight 80 GB GPUs: see docs/long_contexts.md.
extends: qwen3_moe_nvfp4_rl.yaml
output_dir: runs/qwen3-nvfp4-128k

model:
  config:
    max_position_embeddings: 131072
    rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}

optimizer: {offload: true}
rollout:
  max_tokens: 129024
  max_staleness: 4   # so that no step waits for its longest response
  sampler_ranks: 0
  expert_parallel: 4   # leaves the room for a cache
  cache_tokens: 294912
eval: {max_tokens: 129024}
parallel: {context: 8}
launch:
  nodes: 4
  env: {OMP_NUM_THREADS: 8}
