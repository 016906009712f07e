"""GPU memory that can be given back while its addresses, and the CUDA graphs that use them, stay valid."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 512


class ReleasableMemory:
    """Moves tensors into one reserved range of addresses. Moving and releasing both lose their contents."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = torch.cuda.current_device()
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = _checked(driver.cuMemGetAllocationGranularity(self._properties, minimum))

        layouts = [(tensor.shape, tensor.nbytes) for tensor in tensors]
        sizes = [_round_up(nbytes, _ALIGNMENT) for _, nbytes in layouts]
        self._size = _round_up(sum(sizes), granularity)
        self._address = _checked(driver.cuMemAddressReserve(self._size, 0, 0, 0))
        self._mapped = False
        for tensor in tensors:
            tensor.data = tensor.new_empty(0)
        self.restore()

        interface = {"shape": (sum(sizes),), "typestr": "|u1", "data": (int(self._address), False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
        for tensor, (shape, nbytes), piece in zip(tensors, layouts, memory.split(sizes), strict=True):
            tensor.data = piece[:nbytes].view(tensor.dtype).view(shape)

    def release(self) -> None:
        if self._mapped:
            torch.cuda.synchronize()
            _checked(self._driver.cuMemUnmap(self._address, self._size))
            self._mapped = False

    def restore(self) -> None:
        if self._mapped:
            return
        driver = self._driver
        torch.cuda.empty_cache()  # PyTorch's allocator may have taken the memory in the meantime
        handle = _checked(driver.cuMemCreate(self._size, self._properties, 0))
        _checked(driver.cuMemMap(self._address, self._size, 0, handle, 0))
        _checked(driver.cuMemRelease(handle))  # the mapping keeps it alive until `release`
        access = driver.CUmemAccessDesc()
        access.location = self._properties.location
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _checked(driver.cuMemSetAccess(self._address, self._size, [access], 1))
        self._mapped = True


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _checked(result: tuple[Any, ...]) -> Any:
    error, *values = result
    if error:
        kind = torch.OutOfMemoryError if error.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"CUDA could not map the sampler's memory: {error.name}")
    return values[0] if values else None
