# The whole pipeline on a CPU: pretraining, then SFT in NVFP4 on the same additions, then RL.
extends: quickstart.yaml
output_dir: runs/quickstart-sft

pretrain: {steps: 400}
sft:
  steps: 400
  data: generated:addition
  precision: nvfp4_rl
  optimizer: {lr: 1e-3}
