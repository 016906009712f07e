"""Megatron imports flash-linear-attention for layers of its own, which no job here builds.

That takes every job over a second, and on a CPU it prints warnings. Our backward imports the library when it needs it.
"""

import sys
from importlib import import_module


def apply() -> None:
    if "fla" in sys.modules:
        return
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        import_module("megatron.core.ssm.gated_delta_net")
    finally:
        del sys.modules["fla"]
