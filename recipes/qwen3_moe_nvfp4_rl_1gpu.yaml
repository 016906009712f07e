# The flagship's model, data and 8k-token responses on one 80 GB Hopper GPU, by training a low-rank update.
# The unquantized weights stay in host memory. `nvfp4-rl plan` says how much that takes: see docs/adapters.md.
extends: qwen3_moe_nvfp4_rl.yaml
output_dir: runs/qwen3-nvfp4-1gpu

lora: {rank: 32}
optimizer: {lr: 1e-5}   # ten times the rate for whole weights

rollout: {prompts: 4}
eval: {every: 50, samples: 4}
checkpoint: {every: 10}

launch: {executor: local, nodes: 1, processes: 1}
