"""The one place where a device decides which back end runs."""

import torch

from nvfp4_rl.backends.hopper.backend import Hopper
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.reference import Reference


def select_backend(device: torch.device, exact: bool = True) -> Backend:
    return Hopper(device, exact) if device.type == "cuda" else Reference(device, exact)
