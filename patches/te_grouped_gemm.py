"""Transformer Engine 2.21 lets a custom quantizer compute `Linear`'s GEMM, but not `GroupedLinear`'s.

Its grouped GEMM hands custom tensors to cuBLAS. This sends them to the quantizer, one expert at a time, as it
does for its own row-scaled tensors. The function that it replaces is internal, and `tests/test_private_apis.py`
notices when its arguments change.
"""

from functools import cache
from typing import Any


@cache
def apply() -> None:
    from transformer_engine.pytorch.cpp_extensions import general_gemm
    from transformer_engine.pytorch.module import grouped_linear
    from transformer_engine.pytorch.tensor.utils import is_custom

    native = grouped_linear.general_grouped_gemm

    def grouped_gemm(weights: list[Any], inputs: list[Any], out: list[Any], *args: Any, **options: Any) -> Any:
        if not is_custom(weights[0]) or options.get("grad"):
            return native(weights, inputs, out, *args, **options)
        biases = options["bias"] if options["use_bias"] else [None] * len(weights)
        for weight, x, bias, rows in zip(weights, inputs, biases, out[0].split(options["m_splits"]), strict=True):
            rows.copy_(general_gemm(weight, x, out_dtype=rows.dtype, bias=bias)[0])
        return out, biases, None

    grouped_linear.general_grouped_gemm = grouped_gemm
