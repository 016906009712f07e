# The base of `python -m benchmarks.study`: long answers, rollouts that are 4 steps old, and 4 updates in each step.
extends: recipes/quickstart.yaml
steps: 100

model:
  config:
    num_hidden_layers: 8
    hidden_size: 512
    num_attention_heads: 32   # with half as many, cuBLAS gives an H200's sampler and trainer the same bits anyway
    head_dim: 128
    num_experts: 16
    num_experts_per_tok: 4
    moe_intermediate_size: 256
    initializer_range: 0.02

pretrain: {steps: 1500, data: generated:series, optimizer: {lr: 1e-3, warmup_steps: 100}}
data: {path: generated:series, max_prompt_tokens: 16}
algorithm: {mini_batches: 4}
rollout: {prompts: 16, samples: 8, max_tokens: 108, max_staleness: 4, max_in_flight: 80}
trainer: {micro_batch_tokens: 8192}
eval: {every: 20, prompts: 512, temperature: 1}
launch: {device: auto}
