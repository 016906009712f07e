# Qwen3.5-35B-A3B with responses of 126k tokens, on four nodes of eight 80 GB GPUs: see docs/long_contexts.md.
extends: qwen3_5_moe_nvfp4_rl.yaml
output_dir: runs/qwen3.5-nvfp4-128k

optimizer: {offload: true}
rollout:
  max_tokens: 129024
  max_staleness: 4   # so that no step waits for its longest response
  sampler_ranks: 0
  expert_parallel: 4   # leaves the room for a cache
  cache_tokens: 1048576
trainer: {offload_activations: true}
eval: {max_tokens: 129024}
launch:
  env: {OMP_NUM_THREADS: 8}
