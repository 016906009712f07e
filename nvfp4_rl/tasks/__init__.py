"""Data and rewards. Nothing here imports Megatron."""
