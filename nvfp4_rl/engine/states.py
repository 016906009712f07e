"""The tensors behind the cache."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nvfp4_rl.engine.cache import Copies
from nvfp4_rl.engine.pages import pages_for
from nvfp4_rl.families.mixers import PAGE, Paged
from nvfp4_rl.model.batch import to_device
from nvfp4_rl.model.blueprint import Blueprint


class States:
    """Each layer's and the drafter's state on the device, as their specs shape them, and any routes on the host."""

    def __init__(self, blueprint: Blueprint, of_drafter: Sequence[Paged], tokens: int, record_routes: bool) -> None:
        spec = blueprint.spec
        slots = (pages_for(tokens) + 1) * PAGE  # with the scratch page
        self.layers, self.drafter = (
            [blueprint.empty(each.parts, slots, each.heads, each.size) for each in states]
            for states in (spec.states, of_drafter)
        )
        # Slot by slot like the keys, so that they are found with them.
        self.routes = np.empty((slots, len(spec.routed_layers), spec.ffn.top_k), np.int16) if record_routes else None

    @property
    def tensors(self) -> list[Tensor]:
        return self.layers + self.drafter

    def copy(self, copies: Copies) -> None:
        sources, targets = map(list, zip(*copies, strict=True))
        read, written = to_device(np.array([sources, targets]), self.layers[0].device)
        for layer in self.tensors:
            pages = layer.unflatten(1, (-1, PAGE))
            pages[:, written] = pages[:, read]
        if self.routes is not None:
            routes = self.routes.reshape(-1, PAGE, *self.routes.shape[1:])
            routes[targets] = routes[sources]

    def routes_at(self, pages: list[int], positions: range) -> np.ndarray:
        assert self.routes is not None
        places = np.arange(positions.start, positions.stop)
        return self.routes[np.array(pages)[places // PAGE] * PAGE + places % PAGE]
