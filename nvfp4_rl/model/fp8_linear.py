"""Attention's projections with FP8 weights. A power of two scales each row, so BF16 holds their values exactly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.projection import Linear, Packed, Requantized
from nvfp4_rl.quant import fp8


def build_linear(blueprint: Blueprint, name: str) -> torch.nn.Module:
    """Return a `Linear` in the format that the plan gives it."""
    choice = blueprint.plan.choices[f"{name}.weight"]
    if choice.format == "bf16":
        return Linear(blueprint, name)
    return PackedLinear(blueprint, choice.weight.shape) if blueprint.packed_only else FP8Linear(blueprint, name)


class FP8Matrix(torch.nn.Module):
    """Loading writes in place, so CUDA graphs stay valid across weight updates."""

    codes: Tensor
    amax: Tensor

    def __init__(self, blueprint: Blueprint, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._backend = blueprint.backend
        self.register_buffer("codes", torch.empty(shape, dtype=torch.uint8, device=blueprint.device), persistent=False)
        self.register_buffer("amax", torch.empty(shape[0], device=blueprint.device), persistent=False)

    @property
    def quantized(self) -> fp8.FP8Tensor:
        return fp8.FP8Tensor(self.codes.view(torch.float8_e4m3fn), self.amax)

    def load(self, weight: Tensor) -> None:
        q = fp8.by_powers_of_two(weight)
        self.codes.copy_(q.codes.view(torch.uint8))
        self.amax.copy_(q.amax)

    def forward(self, x: Tensor, dtype: torch.dtype, onto: Tensor | None) -> Tensor:
        return self._backend.fp8_matmul(x, self.quantized, dtype, onto)


class PackedLinear(Packed):
    """It is given BF16 weights, and rounds them as the trainer does."""

    def __init__(self, blueprint: Blueprint, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.packed = FP8Matrix(blueprint, shape)

    def forward(self, x: Tensor, dtype: torch.dtype | None = None, onto: Tensor | None = None) -> Tensor:
        return self.packed(x, dtype or x.dtype, onto)

    def load(self, parts: Sequence[Tensor]) -> None:
        self.packed.load(parts[0])


class FP8Linear(Requantized[torch.dtype], Linear):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__(blueprint, name)
        self.packed = FP8Matrix(blueprint, self.shape)

    def refresh(self) -> None:
        self.packed.load(self.current().data)
        self.quantized = self.packed.quantized

    def multiply(self, x: Tensor, dtype: torch.dtype, onto: Tensor | None) -> tuple[Scaled, list[Tensor]]:
        if self.is_bypassed:
            return super().multiply(x, dtype, onto)
        return Scaled(self.packed(x, dtype, onto)), [x]

    def input_gradient(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        return self.backend.input_gradient(grad, self.backend.dequantize(self.packed.quantized, None, grad.dtype))
