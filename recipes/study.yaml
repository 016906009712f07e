# For comparing precisions on a CPU: three-digit products, which a small MoE learns only in part.
extends: quickstart.yaml
output_dir: runs/study
steps: 120

model:
  config: {num_hidden_layers: 4, hidden_size: 64, head_dim: 16, num_experts: 4, moe_intermediate_size: 128}

pretrain: {steps: 1200, data: generated:multiplication, optimizer: {lr: 3e-3}}
data: {path: generated:multiplication}
optimizer: {lr: 3e-4}
eval: {every: 30, prompts: 1000}
launch: {device: cpu}
