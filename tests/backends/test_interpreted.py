from tests.processes import ENVIRONMENT, ROOT, python_command, run


def test_kernels_in_tritons_interpreter():
    """In a process of its own, since Triton reads the variable where a kernel is defined."""
    files = sorted(ROOT.glob("tests/backends/interpreted_*.py"))
    assert files
    command = python_command("-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "tests.backends.interpreted", *files)
    assert " passed" in run(command, env=ENVIRONMENT | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}).stdout
