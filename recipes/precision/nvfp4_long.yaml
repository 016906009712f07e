# For long rollouts: what `nvfp4_rl` keeps in BF16 and decoding reads most of is FP8 here.
extends: nvfp4_rl.yaml
precision:
  attention: fp8
  cache: fp8
  overrides:
    - {layers: last 15%, format: fp8}
