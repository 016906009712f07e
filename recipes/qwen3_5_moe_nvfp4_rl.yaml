# Qwen3.5-35B-A3B on the flagship's data, on four nodes of eight 80 GB GPUs. Its own head drafts: see docs/hybrids.md.
extends: qwen3_moe_nvfp4_rl.yaml
output_dir: runs/qwen3.5-nvfp4

model: {path: Qwen/Qwen3.5-35B-A3B}

rollout:
  speculation: {method: mtp, max_drafts: 3}
launch: {nodes: 4}
