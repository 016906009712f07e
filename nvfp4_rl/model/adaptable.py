"""What attention's projections and the experts' have in common: a weight that is trained whole or by an adapter."""

import math
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.backends.gradients import mark_expert_parallel
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.adapter import Adapter
from nvfp4_rl.model.blueprint import Blueprint


class Adaptable(torch.nn.Module):
    """With an `adapter`, `weight` is its frozen base and lies in host memory. Loaders write `weight` in either case."""

    def __init__(self, blueprint: Blueprint, name: str, shape: tuple[int, ...], expert_ranks: int = 1) -> None:
        super().__init__()
        self.backend = blueprint.backend
        factors = blueprint.adapters.get(name)
        self.adapter = Adapter(blueprint, factors, expert_ranks) if factors else None
        self.weight = _on_the_host(blueprint, shape) if factors else torch.nn.Parameter(blueprint.empty(*shape))
        self._merged: Tensor | None = None
        mark_expert_parallel(self.weight, expert_ranks > 1)

    @property
    def may_be_stale(self) -> bool:
        return self.adapter is not None

    def current(self) -> Tensor:
        """Return the policy's BF16 weights on the device."""
        if self.adapter is None:
            return self.weight
        assert self._merged is not None, "the model has not been refreshed"
        return self._merged

    def refresh(self) -> None:
        """Make what the forward reads. It keeps its address, since a sampler's graphs may use it."""
        if self.adapter:
            self._merged = self.adapter.merge(self.weight.data, self._merged)


def current_weight(module: Any) -> Tensor:
    """For any module of `named_weights`."""
    return (module.current() if isinstance(module, Adaptable) else module.weight).data


def trained_parameters(module: Any) -> list[torch.nn.Parameter]:
    """Those that get a gradient, unless they are frozen."""
    adapter = module.adapter if isinstance(module, Adaptable) else None
    return [adapter.lora_a, adapter.lora_b] if adapter else [module.weight]


def _on_the_host(blueprint: Blueprint, shape: tuple[int, ...]) -> torch.nn.Parameter:
    """Beside a GPU it is pinned, for the speed of its copies. PyTorch's `pin_memory` would round up to a power of 2."""
    # The driver pins whole pages, so no other tensor may lie in these.
    pages = mmap.mmap(-1, math.prod(shape) * blueprint.dtype.itemsize, flags=mmap.MAP_PRIVATE)
    base = torch.nn.Parameter(torch.frombuffer(pages, dtype=blueprint.dtype).view(shape), requires_grad=False)
    if blueprint.device.type == "cuda":
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostRegister(base.data_ptr(), base.nbytes, 0)
        if status != runtime.cudaError.success:
            problem = runtime.cudaGetErrorString(status)
            raise UserError(f"could not pin the base weights in host memory: {problem}. `plan` says how much it takes.")
        weakref.finalize(base, runtime.cudaHostUnregister, base.data_ptr()).atexit = False
    return base
