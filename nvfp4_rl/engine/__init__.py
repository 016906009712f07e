"""The sampler: its scheduler, its KV cache and its passes."""
