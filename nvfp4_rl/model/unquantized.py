"""The modules with one weight that is never quantized. `name` is the module's in the whole model."""

import torch
from torch import Tensor

from nvfp4_rl.backends.differentiable import linear
from nvfp4_rl.model.blueprint import Blueprint


class Linear(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.weight = blueprint.parameter(name)
        self.backend = blueprint.backend

    def forward(self, x: Tensor, dtype: torch.dtype | None = None, onto: Tensor | None = None) -> Tensor:
        return linear(self.backend, x, self.weight, dtype, onto)


class Bias(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.weight = blueprint.parameter(name)


class RMSNorm(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.weight = blueprint.parameter(name)
        self.backend = blueprint.backend
        self.eps = blueprint.spec.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps)
