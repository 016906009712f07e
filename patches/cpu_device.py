"""Megatron-Core 0.21 asks for a CUDA device, stream or synchronization even when it runs over gloo.

Its modules get a stand-in for `torch` that answers with the CPU. The real `torch` stays as it is.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

_CPU = torch.device("cpu")


class _StandIn:
    """Another module, with some attributes replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self.__dict__.update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _NoStream:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


def apply() -> None:
    """Patch the Megatron modules that are imported by now."""
    cuda = _StandIn(
        torch.cuda,
        current_device=lambda: _CPU,
        current_stream=_NoStream,
        stream=lambda _: nullcontext(),
        synchronize=lambda *_: None,
        is_current_stream_capturing=lambda: False,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")}
    stand_in = _StandIn(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            module.torch = stand_in  # type: ignore[attr-defined]


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        return factory(*args, **(kwargs | {"device": _CPU} if kwargs.get("device") == "cuda" else kwargs))

    return create
