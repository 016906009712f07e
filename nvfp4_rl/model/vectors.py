"""The modules whose weight is multiplied by no GEMM. `name` is the module's in the whole model."""

import torch
from torch import Tensor

from nvfp4_rl.model.blueprint import Blueprint


class Bias(torch.nn.Module):
    """Or any other weight that its layer applies by itself."""

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.weight = blueprint.parameter(name)


class RMSNorm(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, name: str, eps: float | None = None) -> None:
        super().__init__()
        self.weight = blueprint.parameter(name)
        self.backend = blueprint.backend
        self.eps = eps or blueprint.spec.norm_eps
        self.offset = blueprint.spec.norm_offset if blueprint.plan.choices[f"{name}.weight"].weight.is_norm else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps, self.offset)
