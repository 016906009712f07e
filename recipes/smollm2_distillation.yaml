# A 4-bit model learns from its own BF16 form, to win back what quantization cost it. It needs prompts, and no reward.
extends: precision/nvfp4_rl.yaml
output_dir: runs/smollm2-distillation
steps: 100

model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}

data:
  path: generated:word_problems
  reward: none
  max_prompt_tokens: 256

algorithm: {teacher: {path: unquantized}}
optimizer: {lr: 3e-5, warmup_steps: 5, schedule: cosine, weight_decay: 0}
rollout: {prompts: 128, samples: 1, max_tokens: 128}
trainer: {micro_batch_tokens: 32768}
eval: {every: 20, prompts: 500, temperature: 1}
checkpoint: {every: 100}
