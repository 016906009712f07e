"""Megatron-Core 0.21 takes its tensors to be on a GPU.

Its optimizers refuse a parameter whose `type()` is not "torch.cuda.BFloat16Tensor" or the like, and it calls
`cuda()` on embeddings that are tied across pipeline stages. Only calls from Megatron get another answer.
CPython's private `sys._getframe` tells who calls, and `tests/test_private_apis.py` notices when that stops working.
"""

import sys
from functools import cache
from typing import Any

import torch


@cache
def apply() -> None:
    real_type = torch.Tensor.type
    real_cuda = torch.Tensor.cuda

    def type_(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and _from_megatron() else result

    def cuda(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self if _from_megatron() else real_cuda(self, *args, **kwargs)

    torch.Tensor.type = type_  # type: ignore[method-assign, assignment]
    torch.Tensor.cuda = cuda  # type: ignore[method-assign, assignment]


def _from_megatron() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.")
