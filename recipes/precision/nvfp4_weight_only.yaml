# 4-bit weights and BF16 activations: the least error, and what vLLM serves on Hopper. It cannot use FP4 tensor cores.
extends: nvfp4_rl.yaml
precision:
  activations: bf16
  scale_search: weights
