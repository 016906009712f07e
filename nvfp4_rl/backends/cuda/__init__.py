"""Hopper's kernels in CUDA C++, for what Triton cannot say. NVRTC compiles each when it is first used."""
