import pytest
import torch

from nvfp4_rl.backends.hopper.backend import Hopper
from nvfp4_rl.backends.reference import Reference


@pytest.fixture(
    params=[
        pytest.param((Reference, "cpu"), id="reference"),
        pytest.param((Reference, "cuda"), id="reference-on-a-gpu", marks=pytest.mark.gpu),
        pytest.param((Hopper, "cuda"), id="hopper", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    kind, device = request.param
    return kind(torch.device(device))


@pytest.fixture
def device(backend):
    return backend.device


@pytest.fixture
def hopper():
    return Hopper(torch.device("cuda"))


@pytest.fixture
def reference():
    return Reference(torch.device("cpu"))
