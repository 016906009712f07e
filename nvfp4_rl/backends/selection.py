"""The one place where a device decides which back end runs."""

import torch

from nvfp4_rl.backends.gpu.blackwell import Blackwell
from nvfp4_rl.backends.gpu.chips import kernels_for
from nvfp4_rl.backends.gpu.hopper import Hopper
from nvfp4_rl.backends.gpu.portable import Portable
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.config.launch import Kernels

GPU_BACKENDS: dict[Kernels, type[Hopper | Portable]] = {"hopper": Hopper, "portable": Portable, "blackwell": Blackwell}


def select_backend(device: torch.device, exact: bool = True, kernels: Kernels = "auto") -> Backend:
    if device.type != "cuda":
        return Reference(device, exact)
    major, _ = torch.cuda.get_device_capability(device)
    return GPU_BACKENDS[kernels_for(major, kernels)](device, exact)
