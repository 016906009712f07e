"""The Megatron-Core model that trainer and sampler share."""

import nvfp4_rl.distributed  # noqa: F401  it imports Megatron without its warnings
