"""The Megatron-Core model that trainer and sampler share."""
