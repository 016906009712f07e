"""NVIDIA Hopper: which kernels, libraries and tiles serve each operation, and the shapes that they take."""
