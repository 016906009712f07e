"""A low-rank update that is merged into its weight before any use, so that only the backward knows of it."""

import math
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends import gradients
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.adapters import Factors
from nvfp4_rl.model.blueprint import Blueprint

_MERGED_AT_A_TIME = 1 << 24  # values


class Adapter(torch.nn.Module):
    """This rank's part of the factors. One with a single matrix is whole on every rank."""

    def __init__(self, blueprint: Blueprint, factors: Factors, expert_ranks: int = 1) -> None:
        super().__init__()
        self.factors = factors
        self.is_as_it_began = False
        self._start: list[Tensor] = []  # both factors on the host, unless it began with no update
        self._backend = blueprint.backend.fastest
        self.lora_a = _factor(blueprint, factors.a, expert_ranks)
        self.lora_b = _factor(blueprint, factors.b, expert_ranks)

    @torch.no_grad()
    def initialize(self, seed: Sequence[int], experts: range) -> None:
        """The update starts at 0. Each expert has a stream of its own, so the layout does not change the values."""
        count, rank, inputs = self.factors.a
        for expert, matrix in zip(experts if count > 1 else [0], self.lora_a, strict=True):
            values = np.random.default_rng([*seed, expert]).uniform(-1, 1, (rank, inputs)) / inputs**0.5
            matrix.copy_(torch.from_numpy(values))
        self.lora_b.zero_()

    def keep_as_start(self) -> None:
        self._start = [factor.data.to("cpu", copy=True) for factor in (self.lora_a, self.lora_b)]

    def merge(self, base: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the policy's BF16 weights on the device, from a `base` that may be on the host."""
        out = self.lora_a.new_empty(base.shape) if out is None else out
        if self.is_as_it_began and not self._start:
            return out.copy_(base, non_blocking=True)
        a, b = self._start if self.is_as_it_began else (self.lora_a.data, self.lora_b.data)
        return merge(base, a, b, self.factors.scale, out)

    def gradients(self, grad: Tensor, x: Tensor, offsets: Tensor | None = None) -> list[Tensor]:
        """Return both factors' for the rows `x` and the `grad` of their products, with no matrix of the full size."""
        backend = self._backend
        a = self.lora_a.data
        b = self.lora_b.data
        if offsets is None or len(a) == 1:
            narrow_x = backend.matmul(x, a[0], x.dtype)
        else:
            narrow_x = backend.grouped_matmul(x, a, offsets)
        if offsets is None or len(b) == 1:
            narrow_grad = backend.input_gradient(grad, b[0])
        else:
            narrow_grad = backend.grouped_input_gradient(grad, b, offsets)
        return [
            self._add_gradient(self.lora_a, narrow_grad * self.factors.scale, x, offsets),
            self._add_gradient(self.lora_b, grad, narrow_x * self.factors.scale, offsets),
        ]

    def _add_gradient(self, factor: Tensor, grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
        total = gradients.accumulator(factor)
        if offsets is not None and len(factor) > 1:
            self._backend.add_grouped_weight_gradient(total, grad, x, offsets)
        elif len(x):
            self._backend.add_weight_gradient(total[0], grad, x)
        return gradients.for_autograd(factor, total)


def merge(base: Tensor, a: Tensor, b: Tensor, scale: float, out: Tensor) -> Tensor:
    """Write `base + scale * b @ a` to `out`, a few experts at a time.

    In FP64 the order of the sum is all but invisible in BF16, so an export on a CPU gets the bytes that a GPU trained.
    """
    matrices = base.view(-1, *base.shape[-2:])
    count = max(_MERGED_AT_A_TIME // matrices[0].numel(), 1)
    stacks = (out.view_as(matrices), matrices, b.expand(len(matrices), -1, -1), a.expand(len(matrices), -1, -1))
    for target, *terms in zip(*(stack.split(count) for stack in stacks), strict=True):
        wide = [term.to(out.device, non_blocking=True).double() for term in terms]
        target.copy_(torch.baddbmm(*wide, alpha=scale).float())
    return out


def base_on_the_host(blueprint: Blueprint, shape: tuple[int, ...]) -> torch.nn.Parameter:
    """Allocate the frozen weights that an adapter is added to. Beside a GPU they are pinned, for quick copies."""
    # PyTorch's `pin_memory` would round up to a power of 2.
    # The driver pins whole pages, so no other tensor may lie in these.
    pages = mmap.mmap(-1, math.prod(shape) * blueprint.dtype.itemsize, flags=mmap.MAP_PRIVATE)
    base = torch.nn.Parameter(torch.frombuffer(pages, dtype=blueprint.dtype).view(shape), requires_grad=False)
    if blueprint.device.type == "cuda":
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostRegister(base.data_ptr(), base.nbytes, 0)
        if status != runtime.cudaError.success:
            problem = runtime.cudaGetErrorString(status)
            raise UserError(f"could not pin the base weights in host memory: {problem}. `plan` says how much it takes.")
        weakref.finalize(base, runtime.cudaHostUnregister, base.data_ptr()).atexit = False
    return base


def _factor(blueprint: Blueprint, shape: tuple[int, int, int], expert_ranks: int) -> torch.nn.Parameter:
    experts, rows, columns = shape
    is_split = experts > 1 and expert_ranks > 1
    factor = torch.nn.Parameter(blueprint.empty(experts // expert_ranks if is_split else experts, rows, columns))
    gradients.mark_expert_parallel(factor, is_split)
    return factor
