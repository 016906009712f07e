# A pretrained model learns to work through word problems, in minutes on one GPU. GSM8K is a second, harder test.
extends: precision/nvfp4_weight_only.yaml   # with 4-bit activations, so small a model learns far less
output_dir: runs/smollm2-word-problems
steps: 60

model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}

data:
  path: generated:word_problems
  eval_path: {word_problems: generated:word_problems, gsm8k: openai/gsm8k}
  instruction: "\nLet's think step by step."
  max_prompt_tokens: 256

optimizer: {lr: 3e-5, warmup_steps: 5}
rollout: {prompts: 32, samples: 16, max_tokens: 192, temperature: 0.7, max_batch: 512}
trainer: {micro_batch_tokens: 32768}
eval: {every: 10, prompts: 500, save_responses: true}
checkpoint: {every: 60}
