# A real pretrained MoE on GSM8K, on one GPU or on a CPU with 24 GiB of memory.
# Of its 24 layers, 0-20 are NVFP4 and 21-23 BF16. Layers 19-23 are trained.
extends: precision/nvfp4_rl.yaml
output_dir: runs/granite-gsm8k
steps: 100

model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  freeze: [model.embed_tokens, {layers: 0-18}]

data:
  path: openai/gsm8k
  eval_path: openai/gsm8k
  instruction: "\nThink step by step, briefly. End with a line of the form 'Answer: NUMBER'."
  max_prompt_tokens: 256

optimizer: {lr: 5e-6}
rollout: {prompts: 4, samples: 4, max_tokens: 256, temperature: 0.8}
trainer: {micro_batch_tokens: 1024}
eval: {every: 50, prompts: 16}
checkpoint: {every: 10, keep: 1}
