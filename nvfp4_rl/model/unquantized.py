"""The modules with one weight that is never quantized. `name` is the module's in the whole model."""

from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.backends.differentiable import linear
from nvfp4_rl.model.adaptable import Adaptable
from nvfp4_rl.model.adapter import Adapter
from nvfp4_rl.model.blueprint import Blueprint


class Linear(Adaptable):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        weight = blueprint.plan.choices[f"{name}.weight"].weight
        super().__init__(blueprint, weight.name, weight.shape)

    def forward(self, x: Tensor, dtype: torch.dtype | None = None, onto: Tensor | None = None) -> Tensor:
        product = linear(self.backend, x, self.current(), dtype, onto)
        if self.adapter is None:
            return product
        return _ToAdapter.apply(product, x.detach(), self.adapter, self.adapter.lora_a, self.adapter.lora_b)


class _ToAdapter(torch.autograd.Function):
    """Leaves a product with merged weights as it is, and gives the factors their gradients."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, x: Tensor, adapter: Adapter, *factors: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.adapter = adapter
        return product

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return grad, None, None, *ctx.adapter.gradients(grad, x)


class Bias(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.weight = blueprint.parameter(name)


class RMSNorm(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, name: str, eps: float | None = None) -> None:
        super().__init__()
        self.weight = blueprint.parameter(name)
        self.backend = blueprint.backend
        self.eps = eps or blueprint.spec.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps)
