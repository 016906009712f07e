import logging
import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

from nvfp4_rl.backends.gpu.chips import kernels_for
from nvfp4_rl.errors import SettingError

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

CHIP_KERNELS = ("hopper", "blackwell")  # a GPU test that takes one as a parameter gets its marker


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="run the tests that use a GPU, and fail any that skips")


def pytest_configure(config):
    if config.getoption("require_gpu"):
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as cause:  # the former from a PyTorch without CUDA
            raise pytest.UsageError(f"--require-gpu: PyTorch has no GPU: {cause}") from None
        config.pluginmanager.register(RequiringAGPU())
        config.option.continue_on_collection_errors = True
    elif not (torch.cuda.is_available() or config.option.markexpr or any("::" in each for each in config.args)):
        config.option.markexpr = "not long"


class RequiringAGPU:
    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not uses_a_gpu(item)])
        items[:] = filter(uses_a_gpu, items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return failing_if_skipped((yield), "deselect it with -m")

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return failing_if_skipped((yield), "leave the file out with --ignore")


def uses_a_gpu(item):
    markers = {marker.name for marker in item.iter_markers()}
    return "no_gpu" not in markers and bool(markers & {"gpu", "te"} or "world" in item.fixturenames)


def failing_if_skipped(report, remedy):
    if report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{reason.rstrip('.')}. That fails under --require-gpu: provide it, or {remedy}."
    return report


@pytest.hookimpl(tryfirst=True)  # before -m reads the markers
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        chosen = [parameters.get(name) for name in ("backend", "gpu", "kernels")]
        for kernels in CHIP_KERNELS:
            if item.get_closest_marker("gpu") and kernels in chosen:
                item.add_marker(f"{kernels}_kernels")
    # Start with the whole runs, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.parent.name not in ("jobs", "train", "launch"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("no_gpu") and torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    for kernels in CHIP_KERNELS:
        if item.get_closest_marker(f"{kernels}_kernels"):
            try:
                kernels_for(torch.cuda.get_device_capability()[0], kernels)
            except SettingError:
                pytest.skip(f"needs a chip that runs the {kernels} kernels (marker {kernels}_kernels)")
    if item.get_closest_marker("te") and not find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine (marker te)")
    if item.get_closest_marker("libraries") and "NVFP4_RL_LIBRARIES" not in os.environ:
        pytest.skip("needs other people's environments: run `make test-libraries`")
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
