"""The modules whose weight is a vector. `name` is the module's in the whole model."""

import torch
from torch import Tensor

from nvfp4_rl.model.blueprint import Blueprint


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
