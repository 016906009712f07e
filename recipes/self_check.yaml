# A short run that tests a cluster's layout on a small random model. See docs/cluster.md.
# Give it your site profile, and the `parallel` and `launch` keys that you plan to use.
extends: quickstart.yaml
output_dir: runs/self-check
steps: 4
self_check: true

model:
  config: {num_hidden_layers: 8, num_experts: 32, num_experts_per_tok: 4}

pretrain: {steps: 0}
data: {reward: checksum}
optimizer: {lr: 1e-3}
rollout: {prompts: 16, samples: 4, max_tokens: 70, audit: true, release_memory: true}
trainer: {micro_batch_tokens: 512}
eval: {prompts: 16}
