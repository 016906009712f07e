"""From samples to weight updates, and the loop around that."""

import nvfp4_rl.distributed  # noqa: F401  it imports Megatron without its warnings
