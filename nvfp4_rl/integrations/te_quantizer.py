"""Our quantizers behind Transformer Engine's custom-recipe interface. They serve the forward GEMM only.

`_quantizer`, `_do_not_clear` and the order of `qgemm`'s arguments are private to Transformer Engine, and are used only
here. `tests/test_private_apis.py` notices when they change, where the package is installed.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformer_engine.pytorch.quantized_tensor import QuantizedTensorStorage, Quantizer
from transformer_engine.pytorch.tensor.identity_tensor import IdentityQuantizer

from nvfp4_rl.backends.operands import RowWeights
from nvfp4_rl.backends.selection import select_backend
from nvfp4_rl.precision.schemes import Quantization
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Scheme


def quantizer_for(how: Quantization, role: Any) -> Quantizer:
    """Quantize the inputs and weights of linear modules, and nothing else."""
    linear = role is not None and role.module_type in ("linear", "grouped_linear")
    if linear and role.tensor_type == "input":
        assert how.activations, "a recipe refuses to leave them BF16"
        return _RowQuantizer(how.activations, runs=None)
    if linear and role.tensor_type == "weight":
        return _RowQuantizer(how.weights, runs=1)
    return IdentityQuantizer()


class _RowQuantizer(Quantizer):
    custom = True

    def __init__(self, scheme: Scheme, runs: int | None) -> None:
        super().__init__(rowwise=True, columnwise=False)
        self.scheme = scheme
        self.runs = runs

    def quantize_impl(self, tensor: Tensor) -> "_Packed":
        q = select_backend(tensor.device).quantize(tensor.detach().flatten(0, -2), self.scheme, self.runs)
        return _Packed(formats.to_parts(q), tensor.shape, tensor.dtype, tensor.device, self)

    def update_quantized(self, src: Tensor, dst: "_Packed", *, noop_flag: Tensor | None = None) -> "_Packed":
        """Refresh a cached weight."""
        for kept, new in zip(dst.parts, self.quantize_impl(src).parts, strict=True):
            kept.copy_(new if noop_flag is None else torch.where(noop_flag.bool(), kept, new))
        return dst

    def qgemm(self, *args: Any, qresult_x: "_Packed", qresult_w: "_Packed", **_: Any) -> Tensor:
        out_dtype = args[3]
        bias = args[6]  # the other arguments repeat parts of the two operands
        x, x_scale = qresult_x.operand()
        weight, weight_scale = qresult_w.operand()
        product = select_backend(x.device, exact=False).matmul(x, weight, torch.float32)
        product = product * (x_scale[:, None] * weight_scale)
        return (product if bias is None else product + bias).to(out_dtype)


@dataclass(eq=False)
class _Packed(QuantizedTensorStorage):
    """The names of the attributes and methods are those that Transformer Engine asks for."""

    parts: list[Tensor]
    original_shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    _quantizer: _RowQuantizer

    custom = True
    _do_not_clear = True  # a cached weight outlives the backward

    @property
    def data(self) -> Tensor:
        return self.parts[0]

    @property
    def scale(self) -> Tensor:
        return self.parts[-1]

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.original_shape if dim is None else self.original_shape[dim]

    def operand(self) -> tuple[Tensor, Tensor]:
        """Return the unscaled rows, and each one's outer scale."""
        q = self._quantized()
        only_expert = self.data.new_zeros(len(self.data), dtype=torch.int32)
        weights = RowWeights(self.scale.new_ones(1), only_expert)
        backend = select_backend(self.device, kernels="portable")  # whose operands are BF16 on every chip
        values, row_scale = backend.gemm_operand(q, None, weights, torch.bfloat16)
        assert row_scale is not None
        return values, row_scale

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        values = select_backend(self.device).dequantize(self._quantized(), None, dtype or self.dtype)
        return values.view(self.original_shape)

    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        """There is no transposed copy to make or drop."""

    def prepare_for_saving(self) -> tuple[list[Tensor], Self]:
        return self.parts, replace(self, parts=[part.new_empty(0) for part in self.parts])

    def restore_from_saved(self, tensors: list[Tensor]) -> list[Tensor]:
        self.parts, rest = list(tensors[: len(self.parts)]), tensors[len(self.parts) :]
        return rest

    def _quantized(self) -> formats.Quantized:
        return formats.from_parts(self.parts, self._quantizer.scheme)
