"""Runs the scheduler's steps on the model. It owns the layers' states and the CUDA graphs, and never waits unasked."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import Sequences
from nvfp4_rl.engine.inputs import Inputs, Shape
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.lockstep import StepSync
from nvfp4_rl.engine.pages import pages_for
from nvfp4_rl.engine.scheduler import Step, Work
from nvfp4_rl.engine.states import States
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.language_model import LanguageModel


class Outputs(NamedTuple):
    drawn: Tensor  # [2, draws] float64: the tokens and their log-probabilities, to be fetched together
    routes: Tensor | None  # [T, layers, top_k]
    hidden: Tensor  # [draws, H]: what the logits were computed from


class PendingStep(NamedTuple):
    """A step that the device has been given."""

    work: list[Work]
    draws: int
    slots: np.ndarray
    outputs: Outputs  # the next step may overwrite them
    drawn: Tensor  # this and `routes` are the host's copies, and are valid once `fetched` has happened
    routes: Tensor | None
    fetched: torch.cuda.Event | None


class Executor:
    def __init__(self, model: LanguageModel, limits: Limits, record_routes: bool) -> None:
        self._model = model
        self._device = model.blueprint.device
        self._most_pages = pages_for(limits.max_length)
        self.states = States(model.blueprint, limits.cache_tokens, record_routes)
        self._graphs: dict[Shape, tuple[Inputs, torch.cuda.CUDAGraph, Outputs]] = {}
        self._graph_pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None

    def launch(self, step: Step, after: PendingStep | None = None, sync: StepSync | None = None) -> PendingStep:
        """Give a step to the device. One that is scheduled ahead takes its tokens from the step it comes `after`.

        In an expert-parallel group the step may be empty, and `sync` decides its shape.
        """
        work = step.work
        if step.copies:
            self.states.copy(step.copies)
        tokens = None if after is None else after.outputs.drawn[0, : len(work)]
        width = sync.width if sync else step.width
        # Where all members of an expert-parallel group decode, each pads its step to the largest.
        sequences = (sync.most_tokens // width if sync and width else len(work)) or 1
        if width and self._graph_pool is not None:
            shape = Shape.of_decoding(_graph_size(sequences), width, self._most_pages)
            inputs, outputs = self._replay_graph(shape, work, tokens)
        else:
            inputs = Inputs(_shape_without_graph(step, sequences, width), self._device)
            inputs.fill(work, tokens)
            outputs = self._forward(inputs, fixed_size=bool(width))
        drawn = outputs.drawn.to("cpu", non_blocking=True, copy=True)
        routes = None if outputs.routes is None else outputs.routes.to("cpu", non_blocking=True, copy=True)
        fetched = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return PendingStep(work, step.draws, inputs.slots.copy(), outputs, drawn, routes, fetched)

    def collect(self, launched: PendingStep) -> list[list[float]]:
        """Wait for a step, and return the tokens that it drew and their log-probabilities."""
        if launched.fetched is not None:
            launched.fetched.synchronize()
        if self.states.routes is not None and launched.routes is not None:
            self.states.routes[launched.slots] = launched.routes.numpy()
        return launched.drawn[:, : launched.draws].tolist()

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def _replay_graph(self, shape: Shape, work: list[Work], tokens: Tensor | None) -> tuple[Inputs, Outputs]:
        """Run a decoding step. The first of its shape runs without a graph, and records one."""
        if shape in self._graphs:
            inputs, graph, outputs = self._graphs[shape]
            inputs.fill(work, tokens)
            graph.replay()
            return inputs, outputs
        inputs = Inputs(shape, self._device)
        inputs.fill(work, tokens)
        outputs = self._forward(inputs, fixed_size=True)  # this also compiles the kernels, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with _without_collection(), torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            self._graphs[shape] = inputs, graph, self._forward(inputs, fixed_size=True)
        return inputs, outputs

    def _forward(self, inputs: Inputs, fixed_size: bool) -> Outputs:
        model = self._model
        given = inputs.on_device
        sequences = Sequences(given.starts, given.lengths, inputs.queries, pages=given.pages)
        chosen: list[Tensor] | None = None if self.states.routes is None else []
        batch = Batch(
            given.tokens,
            given.positions,
            sequences,
            states=self.states.layers,
            slots=given.slots,
            chosen=chosen,
            fixed_size=fixed_size,
        )
        last = model(batch)[:, 0].index_select(0, given.rows)
        logits = model.logits(last)
        positions = given.positions.index_select(0, given.rows)
        backend = model.blueprint.backend
        tokens = backend.sample(logits, model.logit_temperature(given.temperatures), given.seeds, positions)
        scoring = model.logit_temperature(torch.where(given.temperatures > 0, given.temperatures, 1.0))
        drawn = torch.stack([tokens.double(), backend.score(logits, tokens, scoring).logprob.double()])
        return Outputs(drawn, torch.stack(chosen, 1).short() if chosen else None, last)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing a dead graph or pinned memory calls the driver, which would spoil a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _shape_without_graph(step: Step, sequences: int, width: int | None) -> Shape:
    """An idle step still runs one token, since its rank's experts serve the others."""
    pages = max((len(each.pages) for each in step.work), default=1)
    if width:
        return Shape.of_decoding(sequences, width, pages)
    return Shape(step.tokens or 1, sequences, step.draws or 1, pages)


def _graph_size(sequences: int) -> int:
    """Round up to a number with three binary digits, so that few graphs serve every batch and a fifth at most pads."""
    step = 1 << max(sequences.bit_length() - 3, 0)
    return -(-sequences // step) * step
