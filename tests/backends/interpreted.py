"""The pytest plugin under which `test_interpreted.py` runs `interpreted_*.py`, with Triton's interpreter switched on.

The interpreter's BF16 is wrong, so their values are FP16 or FP32.
"""

import pytest
import torch
from triton.runtime import interpreter

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def scalars_as_loop_bounds(monkeypatch):
    """The interpreter holds a scalar as an array of one element, which NumPy no longer lets `int` convert."""
    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)


def pytest_configure():
    # This fills `torch.empty` with NaN, so an output that no program writes cannot pass by luck.
    torch.set_deterministic_debug_mode("error")


def assert_close(actual, expected):
    """Element by element, so that one wrong row among many shows."""
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=2e-5)
