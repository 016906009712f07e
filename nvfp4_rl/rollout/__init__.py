"""The sampler, its KV cache and its weight updates."""
