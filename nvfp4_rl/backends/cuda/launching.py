"""Starting a kernel on PyTorch's stream.

Inside a CUDA graph it starts while earlier kernels still run, and reads some things before it waits for them: weights,
the experts' offsets, where sequences lie, and the keys of earlier steps. So if a graph writes one of those, a kernel
must come between that lets no later one start early: any of PyTorch's, or one of Triton's that is not brief (see
`triton/dependent_launch.py`). Outside a graph there is no overlap, and no such rule.
"""

import ctypes
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4_rl.backends.cuda.compiling import Constants, checked, machine_code

MOST_SHARED_BYTES = 227 << 10


class TensorMap(NamedTuple):
    """Lets TMA copy boxes of a tensor with three axes to shared memory. What lies outside the tensor reads as 0."""

    address: int
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, int, int]
    is_swizzled: bool

    @classmethod
    def of(cls, tensor: Tensor, box: tuple[int, int, int], is_swizzled: bool = False) -> "TensorMap":
        return cls(tensor.data_ptr(), tensor.element_size(), tensor.shape, tensor.stride(), box, is_swizzled)

    @classmethod
    def of_panels(cls, matrix: Tensor, panels: int, rows: int) -> "TensorMap":
        """A panel is 64 columns of a BF16 matrix, which are the 128 bytes of a swizzled row."""
        return cls.of(matrix.unflatten(1, (-1, 64)).transpose(0, 1), (panels, rows, 64), is_swizzled=True)


type Argument = Tensor | TensorMap | int | float | None


class Kernel(NamedTuple):
    name: str  # of the file, and of the function in it
    constants: Constants
    threads: int
    shared_bytes: int = 0

    def launch(self, blocks: tuple[int, int], *arguments: Argument) -> None:
        from cuda.bindings import driver

        torch.cuda.set_device(device := torch.cuda.current_device())  # autograd's threads begin without a context
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *blocks, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        if torch.cuda.is_current_stream_capturing():
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        values = [in_c(argument) for argument in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        checked(driver.cuLaunchKernelEx(config, _load(self, device), ctypes.addressof(addresses), 0))


@cache
def processors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def in_c(argument: Argument) -> Any:
    match argument:
        case Tensor():
            return ctypes.c_void_p(argument.data_ptr())
        case TensorMap():
            return _encode(argument)
        case int():
            return ctypes.c_int(argument)
        case float():
            return ctypes.c_float(argument)
    return ctypes.c_void_p()


@cache
def _load(kernel: Kernel, device: int) -> Any:
    from cuda.bindings import driver

    module = checked(driver.cuModuleLoadData(machine_code(kernel.name, kernel.constants)))
    function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, most_shared, kernel.shared_bytes))
    return function


@lru_cache(4096)
def _encode(tensor_map: TensorMap) -> Any:
    from cuda.bindings import driver

    address, item_size, shape, strides, box, is_swizzled = tensor_map
    swizzles = driver.CUtensorMapSwizzle
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_size}"),
            3,
            address,
            [driver.cuuint64_t(size) for size in reversed(shape)],
            [driver.cuuint64_t(stride * item_size) for stride in reversed(strides[:2])],
            [driver.cuuint32_t(size) for size in reversed(box)],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_128B if is_swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return (ctypes.c_char * 128).from_buffer_copy(ctypes.string_at(encoded.getPtr(), 128))
