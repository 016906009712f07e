# Qwen3.5-35B-A3B on one 80 GB Hopper GPU, by training a low-rank update: see docs/adapters.md and docs/hybrids.md.
extends: qwen3_moe_nvfp4_rl_1gpu.yaml
output_dir: runs/qwen3.5-nvfp4-1gpu

model: {path: Qwen/Qwen3.5-35B-A3B}

rollout:
  speculation: {method: mtp, max_drafts: 3}
