import logging
import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start with the whole runs, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("jobs", "train", "launch"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("te") and not find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    if item.get_closest_marker("slurm") and "NVFP4_RL_THROWAWAY_SLURM" not in os.environ:
        pytest.skip("needs a Slurm of its own: run `make test-slurm`")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def logging_warnings():
    """Commands that tests run in their own process change this logger, and NeMo-Run changes the root's level."""
    logger = logging.getLogger("nvfp4_rl")
    logger.setLevel(logging.WARNING)
    logger.handlers.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def world():
    """One rank: on the GPU if there is one, so that the same tests cover both."""
    from nvfp4_rl.config.recipe import Parallel
    from nvfp4_rl.distributed.world import Rendezvous, start_world

    with start_world(Rendezvous.alone(), Parallel(), "cuda" if torch.cuda.is_available() else "cpu") as started:
        yield started
