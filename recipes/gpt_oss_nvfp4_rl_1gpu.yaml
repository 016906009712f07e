# gpt-oss-20b on one 80 GB Hopper GPU, by training a low-rank update: see docs/adapters.md and docs/hybrids.md.
extends: qwen3_moe_nvfp4_rl_1gpu.yaml
output_dir: runs/gpt-oss-nvfp4-1gpu

model: {path: openai/gpt-oss-20b}

data:
  chat_template_kwargs: {reasoning_effort: medium}
