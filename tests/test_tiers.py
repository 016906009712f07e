"""Which tests pytest runs, and when a skip is a failure, on a made-up suite under our own `conftest.py`."""

import pytest
import torch

from tests import conftest
from tests.processes import ROOT

SUITE = """
import pytest

@pytest.fixture
def world(): pass

def test_plain(): pass

def test_on_any_device(world): pass

@pytest.mark.no_gpu
def test_only_on_a_cpu(world): pass

@pytest.mark.long
def test_long(): pass

@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["hopper", "portable", "blackwell"])
def test_kernels(kernels): pass

@pytest.mark.gpu
@pytest.mark.te
def test_te(): pass
"""
ON_HOPPER = {"test_on_any_device", "test_kernels[hopper]", "test_kernels[portable]", "test_kernels[blackwell]"}


@pytest.fixture
def run(pytester, monkeypatch):
    """Run the suite without Transformer Engine, on a chip of that major capability or on none."""
    pytester.makepyfile(test_suite=SUITE)

    def run(*arguments, chip=None):
        def init():
            if not chip:
                raise RuntimeError("Found no NVIDIA driver")

        monkeypatch.setattr(conftest, "find_spec", lambda _: None)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(chip))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (chip, 0))
        settings = ["-c", ROOT / "pyproject.toml", "--rootdir", pytester.path, "-p", "no:cacheprovider"]
        return pytester.inline_run(*settings, *arguments, plugins=[conftest])

    return run


def passed(result):
    return {report.head_line for report in result.listoutcomes()[0]}


def failed(result):
    return {report.head_line: str(report.longrepr) for report in result.getfailures()}


def test_a_cpu_runs_long_tests_only_when_asked(run):
    result = run(".")
    assert (result.ret, passed(result)) == (0, {"test_plain", "test_on_any_device", "test_only_on_a_cpu"})
    assert passed(run(".", "-m", "long")) == passed(run("test_suite.py::test_long")) == {"test_long"}


def test_without_the_option_a_gpu_runs_what_it_can(run):
    result = run(".", chip=9)
    assert (result.ret, passed(result)) == (0, ON_HOPPER | {"test_plain", "test_long"})


def test_requiring_a_gpu_that_is_not_there_fails_with_the_cause(run, capsys):
    assert run(".", "--require-gpu").ret == pytest.ExitCode.USAGE_ERROR
    assert "--require-gpu: PyTorch has no GPU: Found no NVIDIA driver" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("chip", "unable", "markers"),
    [
        (9, [], "not te"),
        (10, ["hopper"], "not te and not hopper_kernels"),
        (8, ["hopper", "blackwell"], "not te and not hopper_kernels and not blackwell_kernels"),
    ],
)
def test_a_test_that_cannot_run_fails_unless_it_is_deselected(run, chip, unable, markers):
    missing = {"test_te": "marker te"} | {f"test_kernels[{each}]": f"marker {each}_kernels" for each in unable}
    result = run(".", "--require-gpu", chip=chip)
    assert (result.ret, set(failed(result))) == (1, set(missing))
    assert all(missing[name] in message for name, message in failed(result).items())
    result = run(".", "--require-gpu", "-m", markers, chip=chip)
    assert (result.ret, passed(result)) == (0, ON_HOPPER - set(missing))


@pytest.mark.parametrize(
    "source",
    ["pytest.skip('no pears', allow_module_level=True)", "@pytest.mark.gpu\ndef test(): pytest.skip('no pears')"],
)
def test_a_skip_for_any_other_reason_fails_too(run, pytester, source):
    pytester.makepyfile(test_other=f"import pytest\n{source}")
    result = run(".", "--require-gpu", "-m", "not te", chip=9)
    (message,) = failed(result).values()
    assert (result.ret, "no pears" in message, passed(result)) == (1, True, ON_HOPPER)
