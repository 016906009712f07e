"""Adam for one vector of weights. Between updates each rank holds only its share of them and of their moments."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adam import adam

from nvfp4_rl.distributed.resharding import all_gather

_BETAS = (0.9, 0.95)
_EPSILON = 1e-8
_ALIGNMENT = 128  # values


class ShardedAdam:
    """Every rank of the group makes the same calls."""

    def __init__(self, values: Tensor, group: Any, device: torch.device) -> None:
        self._group = group
        size = -(-len(values) // (group.size() * _ALIGNMENT)) * _ALIGNMENT
        self._own = slice(group.rank() * size, (group.rank() + 1) * size)
        self.state = {name: torch.zeros(size, device=device) for name in ("weights", "mean", "square")}
        self.state["steps"] = torch.zeros((), device=device)
        self.state["weights"][: len(values[self._own])] = values[self._own]

    def gathered(self) -> Tensor:
        """Return all weights in BF16, with some padding after them."""
        own = self.state["weights"].bfloat16()
        return own if self._group.size() == 1 else all_gather(own, self._group)

    def step(self, gradient: Tensor, lr: float) -> None:
        """Follow the sum of the ranks' gradients, scaled to a norm of 1. One that is 0 or not finite is passed over."""
        own = gradient[self._own]
        if self._group.size() > 1:
            dist.reduce_scatter_tensor(own, gradient, group=self._group)
        own = own.float()
        squares = own.norm().square()
        if self._group.size() > 1:
            dist.all_reduce(squares, group=self._group)
        if not 0 < (norm := math.sqrt(squares.item())) < math.inf:
            return
        weights, mean, square, steps = ([self.state[name]] for name in ("weights", "mean", "square", "steps"))
        settings: dict[str, Any] = {"lr": lr, "beta1": _BETAS[0], "beta2": _BETAS[1], "eps": _EPSILON}
        settings |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False, "fused": True}
        adam(weights, [own.div_(norm)], mean, square, [], steps, **settings)
