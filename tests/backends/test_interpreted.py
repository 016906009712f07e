import pytest

from tests.processes import ENVIRONMENT, ROOT, python_command, run

QUICK = "interpreted_attention.py"
OTHERS = sorted(file.name for file in ROOT.glob("tests/backends/interpreted_*.py") if file.name != QUICK)


@pytest.mark.parametrize("name", [QUICK, *(pytest.param(name, marks=pytest.mark.long) for name in OTHERS)])
def test_kernels_in_tritons_interpreter(name):
    """In a process of its own, since Triton reads the variable where a kernel is defined."""
    options = ["-q", "-p", "no:cacheprovider", "-p", "tests.backends.interpreted"]
    command = python_command("-m", "pytest", *options, ROOT / "tests/backends" / name)
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    assert " passed" in run(command, env=environment, timeout=1200).stdout
