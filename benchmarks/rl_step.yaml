# The job whose step `python -m benchmarks rl_step` times. The benchmark brings random weights, prompts and rewards.
output_dir: runs/rl_step
steps: 100
model:
  path: Qwen/Qwen3-30B-A3B
  config: {num_hidden_layers: 4, vocab_size: 12672}
data: {path: "generated:addition", max_prompt_tokens: 128}
rollout: {prompts: 8, samples: 8, max_tokens: 1024}
precision: {experts: nvfp4}
