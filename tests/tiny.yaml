# A random model and a reward that it meets half of the time, so that every step has a gradient.
extends: recipes/quickstart.yaml
steps: 4
model: {config: {initializer_range: 0.05}}
pretrain: {steps: 0, batch_size: 8}
data: {reward: checksum}
optimizer: {lr: 1e-3}
rollout: {prompts: 4, samples: 4}
trainer: {micro_batch_tokens: 64}
eval: {prompts: 4}
launch: {device: cpu}
