# The full method. docs/method.md gives the reason for each line.
precision:
  experts: nvfp4
  activation_scale: token
  four_over_six: mse
  bound: {weights: 256, activations: 256}
  backward: dequantized
  weight_decay: false
  overrides:
    - {layers: last 15%, format: bf16}
