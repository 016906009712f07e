"""What the layer spec hands to every module."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.backends.selection import select_backend
from nvfp4_rl.config.launch import Kernels
from nvfp4_rl.families.adapters import Factors
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.precision.plan import PrecisionPlan


@dataclass(frozen=True)
class Blueprint:
    spec: ModelSpec
    plan: PrecisionPlan
    device: torch.device
    exact: bool = True
    kernels: Kernels = "auto"
    plain: bool = False  # run the reference, even on a GPU
    recompute: bool = False
    offloads_inputs: bool = False  # those that recomputation keeps
    value_head: bool = False
    adapters: Mapping[str, Factors] = field(default_factory=dict)  # by the name of the weight
    packed_only: bool = False  # a sampler keeps no BF16 original of a quantized weight
    dtype: torch.dtype = torch.bfloat16

    @cached_property
    def backend(self) -> Backend:
        if self.plain:
            return Reference(self.device, self.exact)
        return select_backend(self.device, self.exact, self.kernels)

    def parameter(self, module: str) -> torch.nn.Parameter:
        """Allocate a module's weight, in the shape that the model's definition gives it."""
        weight = self.plan.choices[f"{module}.weight"].weight
        values = torch.empty(weight.shape, dtype=self.dtype_of(weight), device=self.device)
        return torch.nn.Parameter(values, requires_grad=not weight.is_fixed)

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return torch.float32 if weight.is_fixed else self.dtype

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)
