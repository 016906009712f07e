"""The training stages."""

import nvfp4_rl.model  # noqa: F401  it imports Megatron without its warnings
