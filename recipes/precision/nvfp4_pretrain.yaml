# NVIDIA's pretraining recipe: the baseline that the method argues against. It runs at reference speed.
precision:
  experts: nvfp4
  activation_scale: tensor
  weight_block: 16x16
  four_over_six: none
  backward: quantized
  hadamard: true
  stochastic_rounding: true
  weight_decay: true
  overrides: []

# A tensor-wide scale makes every token depend on its batch.
rollout: {exact: false}
