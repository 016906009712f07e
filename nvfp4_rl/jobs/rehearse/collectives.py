"""A torch.distributed back end in which rank 0 is alone, and every other rank is taken to be its twin.

Twins hold the same weights and route alike, so an all-gather repeats this rank's part and an all-to-all gives back
what it was given. The model is then a real one, whose experts repeat, and sampler and trainer must agree on it.
"""

from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BACKEND = "stand_in"


class _Done(dist.Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class _Twins(dist.ProcessGroup):
    """Reductions leave this rank's values as they are: their size and their memory are right, and not their sum."""

    def __init__(self, _store: dist.Store, rank: int, size: int, _timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._sent_shapes: deque[Tensor] = deque()

    def _set_group_name(self, name: str) -> None:
        self._name = name  # the base class keeps it in a C++ back end, and this group has none

    @property
    def group_name(self) -> Any:
        return self._name

    def getBackendName(self) -> str:
        return BACKEND

    def _nothing(self, *_: Any, **__: Any) -> _Done:
        return _Done()

    barrier = allreduce = allreduce_coalesced = _nothing
    # Megatron reduces gradients and gathers parameters in place, so the other ranks' shards keep what they hold.
    reduce_scatter_tensor_coalesced = allgather_into_tensor_coalesced = _nothing

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> _Done:  # type: ignore[override]
        for copies, own in zip(outputs, inputs, strict=True):
            for copy in copies:
                copy.copy_(own)
        return _Done()

    def _allgather_base(self, output: Tensor, own: Tensor, *_: Any) -> _Done:
        if output.untyped_storage().data_ptr() != own.untyped_storage().data_ptr():
            output.view(self.size(), -1).copy_(own.flatten())
        return _Done()

    def _reduce_scatter_base(self, output: Tensor, whole: Tensor, *_: Any) -> _Done:
        if output.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
            output.copy_(whole[: len(output)])
        return _Done()

    def alltoall_base(self, output: Tensor, own: Tensor, *_: Any) -> _Done:
        if output.shape == own.shape:  # or else these are weights for absent samplers
            output.copy_(own)
        return _Done()

    # The names that PyTorch calls from 2.13 on.
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = all_gather_single_coalesced = _nothing
    all_gather_single = _allgather_base
    all_to_all_single = alltoall_base

    def broadcast(self, tensors: list[Tensor], options: Any) -> _Done:  # type: ignore[override]
        if options.rootRank != self.rank():
            for tensor in tensors:
                fill_at_random(tensor)
        return _Done()

    def send(self, tensors: list[Tensor], *_: Any) -> _Done:
        """A pipeline stage announces each activation's shape, and is told the same for its gradient."""
        self._sent_shapes.extend(tensor for tensor in tensors if not tensor.is_floating_point())
        return _Done()

    def recv(self, tensors: list[Tensor], *_: Any) -> _Done:
        for tensor in tensors:
            if tensor.is_floating_point():
                fill_at_random(tensor)
            else:
                tensor.copy_(self._sent_shapes.popleft())
        return _Done()


@torch.no_grad()
def fill_at_random(part: Tensor) -> Tensor:
    """Make up a weight, a gradient, or a part of a packed weight."""
    if part.dtype == torch.uint8:
        return part.random_(0x78)  # as a block scale or an FP8 code, none of these is NaN
    if part.dtype == torch.float32:
        return part.fill_(0.1)  # the largest magnitude of a packed matrix
    return part.fill_(1.0) if part.ndim == 1 else part.normal_(std=0.02)


dist.Backend.register_backend(BACKEND, _Twins, devices=["cpu", "cuda"])
