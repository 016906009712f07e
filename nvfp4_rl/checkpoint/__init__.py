"""A run's folder and checkpoints, the Megatron and Hugging Face formats, and export."""
