import pytest
import torch

from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.backends.selection import GPU_BACKENDS

ON_A_GPU = [pytest.param(kernels, marks=pytest.mark.gpu) for kernels in GPU_BACKENDS]


def gpu_backend(kernels):
    return GPU_BACKENDS[kernels](torch.device("cuda"))


@pytest.fixture(params=["reference", pytest.param("reference-on-a-gpu", marks=pytest.mark.gpu), *ON_A_GPU])
def backend(request):
    if request.param in GPU_BACKENDS:
        return gpu_backend(request.param)
    return Reference(torch.device("cpu" if request.param == "reference" else "cuda"))


@pytest.fixture
def device(backend):
    return backend.device


@pytest.fixture(params=ON_A_GPU)
def gpu(request):
    return gpu_backend(request.param)


@pytest.fixture
def reference():
    return Reference(torch.device("cpu"))
