# E4M3 experts, with one scale for each token and one for each weight matrix.
precision:
  experts: fp8
  activation_scale: token
  backward: dequantized
  weight_decay: true
  overrides: []
