# A multi-turn game with two policy seats. Pretraining teaches the rules, and self-play the strategy.
# The held-out accuracy is the win rate against random legal moves.
extends: quickstart.yaml
output_dir: runs/nim
steps: 100

pretrain: {steps: 200, data: generated:nim}
data: {path: generated:nim, environment: nim}
optimizer: {lr: 2e-4}
rollout: {prompts: 11, samples: 12, max_tokens: 2, max_episode_tokens: 63}
eval: {samples: 40, temperature: 1.0, environment_kwargs: {opponent: random}}
