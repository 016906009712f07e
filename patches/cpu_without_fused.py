"""Megatron-Core 0.21 takes its optimizer and gradient clipping from Transformer Engine or apex if it finds one.

Both run only on a GPU, so a process on the CPU must not find them.
"""

import sys


def apply() -> None:
    """Call before Megatron is imported."""
    for package in ("transformer_engine", "apex", "amp_C"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
