# The full method with better block scales, in the same bytes. Serving engines cannot follow it on activations.
extends: nvfp4_rl.yaml
precision:
  scale_search: all
