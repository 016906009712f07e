# No quantization.
precision:
  experts: bf16
  overrides: []
