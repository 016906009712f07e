"""Transformer Engine, and stock Megatron's layers."""
