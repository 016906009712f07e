# The whole pipeline on a CPU: pretraining, then SFT on worked examples, then RL. `nvfp4-rl export` takes the result.
extends: quickstart.yaml
output_dir: runs/quickstart-sft

pretrain: {steps: 400}
sft:
  steps: 400
  data: generated:addition
  precision: nvfp4_rl
  optimizer: {lr: 1e-3}
