# Tool calls on a CPU: the quickstart's model learns to ask the right tool, and to pass its result on.
extends: quickstart.yaml
output_dir: runs/calculator
steps: 40

pretrain: {steps: 400, data: generated:calculator, batch_size: 24}
data:
  path: generated:calculator
  environment: calculator
  chat_template: true
  max_prompt_tokens: 32
optimizer: {lr: 2e-4}
rollout: {prompts: 8, max_tokens: 72, max_episode_tokens: 128}
eval: {prompts: 200, temperature: 1.0}
