"""Number formats, in plain PyTorch."""
