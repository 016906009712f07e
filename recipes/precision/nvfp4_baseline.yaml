# The per-token forward and nothing else: the backward differentiates the unquantized layer.
precision:
  experts: nvfp4
  activation_scale: token
  four_over_six: none
  backward: original
  weight_decay: true
  overrides: []
