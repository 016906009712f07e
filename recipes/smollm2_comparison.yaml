# A real pretrained model learns to compare numbers, on two CPU cores. It is dense, so its MLPs are what is quantized.
extends: precision/nvfp4_rl.yaml
output_dir: runs/smollm2
steps: 30

model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 16}

data:
  path: generated:comparison
  reward: exact
  chat_template: false
  max_prompt_tokens: 32

optimizer: {lr: 3e-4}
rollout: {prompts: 12, samples: 6, max_tokens: 2}
eval: {every: 5, prompts: 300, save_responses: true}
