"""The pytest plugin under which `test_interpreted.py` runs `interpreted_*.py`, with Triton's interpreter switched on.

It mends the interpreter where that differs from a GPU.
"""

import ast

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

CPU = torch.device("cpu")


def pytest_configure():
    # This fills `torch.empty` with NaN, so an output that no program writes cannot pass by luck.
    torch.set_deterministic_debug_mode("error")


@pytest.fixture(autouse=True)
def arithmetic(monkeypatch):
    """It computes on BF16's bits as on integers, rounds a multiply-add twice, and keeps a NaN as the minimum."""
    binary_op = InterpreterBuilder.binary_op

    def on_values(self, a, b, op):
        if a.dtype.scalar != tl.bfloat16:
            return binary_op(self, a, b, op)
        result = op(_values(a), _values(b))
        return _rounded(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    replacements = {
        "binary_op": on_values,
        "get_bf16": lambda _, value: _rounded(np.array([value]), tl.bfloat16),
        "cast_impl": lambda _, x, dtype: _rounded(_values(x), dtype),
        "create_fma": lambda _, x, y, z: _rounded(_in_fp64(x) * _in_fp64(y) + _in_fp64(z), z.dtype),
        "create_dot": lambda _, x, y, z, *options: _rounded(_in_fp64(x) @ _in_fp64(y) + z.data, z.dtype),
        "create_minnumf": lambda self, a, b: self.binary_op(a, b, np.fmin),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(InterpreterBuilder, name, replacement, raising=name != "get_bf16")


@pytest.fixture(autouse=True)
def loops(monkeypatch):
    """Its scalars are arrays, which NumPy no longer takes as a loop's bounds, and its counters are no tensors."""
    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def count_in_a_tensor(self, loop):
        if "static_range" not in ast.unparse(loop.iter):  # the interpreter makes a tensor of whatever is assigned
            counter = ast.Assign([loop.target], ast.Name(loop.target.id, ast.Load()))
            loop.body.insert(0, ast.copy_location(counter, loop))
        return self.generic_visit(loop)

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
    monkeypatch.setattr(interpreter.ASTTransformer, "visit_For", count_in_a_tensor, raising=False)


def assert_close(actual, expected):
    """Element by element, so that one wrong row among many shows."""
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=2e-5)


def _values(handle):
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _in_fp64(handle):
    return _values(handle).astype(np.float64)


def _rounded(values, dtype):
    if dtype.scalar == tl.bfloat16:
        return TensorHandle(torch.tensor(values).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)
