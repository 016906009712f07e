"""The way from rows to a quantized GEMM's result. Sampler, trainer and the check of the kernels all take it."""

import torch
from torch import Tensor

from nvfp4_rl.backends.interface import Backend, PackedWeights
from nvfp4_rl.backends.operands import ExpertRows, Scaled
from nvfp4_rl.precision.schemes import Quantization
from nvfp4_rl.quant.formats import Quantized


def quantized_product(
    backend: Backend,
    rows: Tensor | Quantized,
    source: Tensor | None,
    layout: ExpertRows,
    packed: PackedWeights,
    how: Quantization,
    dtype: torch.dtype = torch.bfloat16,
) -> Scaled:
    """Multiply the rows `source`, or all, by their experts' weights. Quantized rows are widened to `dtype`."""
    weights = packed.for_rows(layout)
    if not isinstance(rows, Tensor):
        operand = backend.gemm_operand(rows, source, weights, dtype)
    elif how.activations is None or how.per_token:  # nobody keeps the packed bytes, so a back end may skip them
        operand = backend.quantized_operand(rows, source, how.activations, weights)
    else:
        operand = backend.gemm_operand(backend.quantize(rows, how.activations, runs=1), source, weights, rows.dtype)
    return packed.multiply(operand, layout)
