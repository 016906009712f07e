"""Triton kernels and their launches. Each has the meaning of the `Backend` method that it is named for."""
