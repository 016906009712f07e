"""What the layer spec hands to every module."""

from dataclasses import dataclass

import torch

from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.precision.policy import Policy


@dataclass(frozen=True)
class Blueprint:
    architecture: Architecture
    policy: Policy
    device: torch.device
    exact: bool = True
    recompute: bool = False
    value_head: bool = False
    packed_only: bool = False  # a sampler keeps no BF16 original of a quantized weight
    dtype: torch.dtype = torch.bfloat16

    def parameter(self, *shape: int) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device))
