"""This machine's GPUs, and what their kernels need. It asks the driver, since importing torch takes seconds."""

import ctypes
import logging
import os
import runpy
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError

_H100_GIB = 79
_DRIVER_RESERVE = GIB // 2  # nvidia-smi counts it, and no program can have it
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GPU:
    name: str
    memory: int
    capability: str


@cache
def visible_gpus() -> list[GPU]:
    rows = _query("index,uuid,name,memory.total,compute_cap")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        rows = [row for name in names for row in rows if name == row[0] or row[1].startswith(name)]
    return [GPU(name, int(size) << 20 if size.isdigit() else 0, capability) for _, _, name, size, capability in rows]


def usable_memory(gpus: list[GPU]) -> int:
    return min(gpu.memory for gpu in gpus) - _DRIVER_RESERVE


def planned_card(recipe: Recipe) -> float:
    """Return the bytes of each GPU that the job will run on, as far as that can be known here."""
    if recipe.launch.gpu_memory:
        return recipe.launch.gpu_memory * GIB
    if recipe.launch.executor == "local" and (gpus := visible_gpus()):
        return usable_memory(gpus)
    return _H100_GIB * GIB


def check_driver() -> None:
    torch = find_spec("torch")
    assert torch and torch.origin
    cuda = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    if cuda is None:
        raise UserError("this build of PyTorch has no CUDA. Install one that has, or set launch.device=cpu.")
    major = int(cuda.partition(".")[0])
    if (supported := _driver_cuda_version()) < major:
        series = f"of the {_FIRST_DRIVERS[major]} series or later" if major in _FIRST_DRIVERS else "for that"
        versions = ", ".join({row[0] for row in _query("driver_version")})
        has = f"supports CUDA {supported}" if supported else "has no libcuda.so.1 that this process can load"
        raise UserError(
            f"PyTorch is built for CUDA {major}, which needs an NVIDIA driver {series}. "
            f"This machine's is {versions}, and {has}."
        )


def check_compiler() -> None:
    """Require a C compiler and Python's headers, since Triton builds a module to launch its kernels."""
    candidates = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, candidates)):
        raise UserError(
            f"Triton needs a C compiler on every GPU machine, and there is no {' or '.join(candidates)} here. "
            "Install gcc, or name a compiler in the variable CC."
        )
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        raise UserError(f"Triton needs Python's headers, and {header} is missing. On Debian they are in python3-dev.")


def _driver_cuda_version() -> int:
    """Return the newest major version of CUDA that the driver supports, or 0.

    The library knows it better than nvidia-smi: a container may bring one that is newer than the driver.
    """
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _query(fields: str) -> list[list[str]]:
    if shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        logger.warning(f"Found no GPU, because nvidia-smi failed: {(result.stdout + result.stderr).strip()}")
        return []
    return [line.split(", ") for line in result.stdout.splitlines()]
