"""What the layer spec hands to every module."""

from dataclasses import dataclass

import torch

from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.precision.plan import PrecisionPlan


@dataclass(frozen=True)
class Blueprint:
    spec: ModelSpec
    plan: PrecisionPlan
    device: torch.device
    exact: bool = True
    recompute: bool = False
    value_head: bool = False
    packed_only: bool = False  # a sampler keeps no BF16 original of a quantized weight
    dtype: torch.dtype = torch.bfloat16

    def parameter(self, module: str) -> torch.nn.Parameter:
        """Allocate a module's weight, in the shape that the model's definition gives it."""
        return torch.nn.Parameter(self.empty(*self.plan.choices[f"{module}.weight"].weight.shape))

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)
