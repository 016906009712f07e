"""The tensors behind the cache."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.operands import RecurrentState
from nvfp4_rl.engine.cache import Copies
from nvfp4_rl.engine.limits import CacheSizes
from nvfp4_rl.families.mixers import PAGE, Paged, Recurrent
from nvfp4_rl.model.batch import to_device
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.precision.plan import cached_states


class States:
    """Each layer's and the drafter's state on the device, as their specs shape them, and any routes on the host."""

    def __init__(
        self, blueprint: Blueprint, of_drafter: Sequence[Paged], sizes: CacheSizes, record_routes: bool
    ) -> None:
        spec = blueprint.spec
        self._blueprint = blueprint
        self._sizes = sizes
        self._paged: list[Tensor] = []
        self._windowed: list[Tensor] = []
        self._recurrent: list[Tensor] = []
        states = cached_states(blueprint.plan.precision, spec)
        self.layers = [self._in_slots(each) if isinstance(each, Recurrent) else self._in_pages(each) for each in states]
        self.drafter = [self._in_pages(each) for each in of_drafter]
        # Slot by slot like the keys, so that they are found with them.
        shape = ((sizes.pages + 1) * PAGE, len(spec.routed_layers), spec.ffn.top_k)
        self.routes = np.empty(shape, np.int16) if record_routes else None

    @property
    def tensors(self) -> list[Tensor]:
        return self._paged + self._windowed + self._recurrent

    def before_step(self, copies: Copies) -> None:
        self._copy(copies.pages, map(_by_page, self._paged))
        self._copy(copies.window_pages, map(_by_page, self._windowed))
        self._copy(copies.slots, self._recurrent)
        if self.routes is not None and copies.pages:
            routes = self.routes.reshape(-1, PAGE, *self.routes.shape[1:])
            routes[list(copies.pages)] = routes[list(copies.pages.values())]

    def after_step(self, copies: Copies) -> None:
        self._copy(copies.snapshots, self._recurrent)

    def routes_at(self, pages: list[int], positions: range) -> np.ndarray:
        assert self.routes is not None
        places = np.arange(positions.start, positions.stop)
        return self.routes[np.array(pages)[places // PAGE] * PAGE + places % PAGE]

    def _in_pages(self, state: Paged) -> Tensor:
        shape = state.parts, (self._sizes.pages_of(state) + 1) * PAGE, state.heads, state.size
        tensor = fp8_cache.empty(shape, self._blueprint.device) if state.is_fp8 else self._blueprint.empty(*shape)
        (self._windowed if state.window and self._sizes.window_pages else self._paged).append(tensor)
        return tensor

    def _in_slots(self, state: Recurrent) -> RecurrentState:
        slots = self._sizes.slots + 1
        tensors = RecurrentState(
            torch.empty(slots, *state.matrices, dtype=torch.float32, device=self._blueprint.device),
            self._blueprint.empty(slots, state.recent_tokens(self._sizes.drafts), state.inputs),
        )
        self._recurrent += tensors
        return tensors

    def _copy(self, sources: dict[int, int], tensors: Iterable[Tensor]) -> None:
        if sources:
            written, read = to_device(np.array([list(sources), list(sources.values())]), self._blueprint.device)
            for tensor in tensors:
                tensor[written] = tensor[read]


def _by_page(layer: Tensor) -> Tensor:
    return layer.unflatten(1, (-1, PAGE)).transpose(0, 1)
