"""Runs the scheduler's steps on the model. It owns the KV cache and the CUDA graphs, and never waits unasked."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import PAGE, Sequences
from nvfp4_rl.engine.inputs import Inputs
from nvfp4_rl.engine.pages import pages_for
from nvfp4_rl.engine.scheduler import Step, Work
from nvfp4_rl.engine.team import Round
from nvfp4_rl.model.batch import Batch, to_device
from nvfp4_rl.model.language_model import LanguageModel


class Outputs(NamedTuple):
    drawn: Tensor  # [2, B] float64: the tokens and their log-probabilities, to be fetched together
    routes: Tensor | None  # [T, layers, top_k]
    hidden: Tensor  # [B, H]: what the logits were computed from


class Pass(NamedTuple):
    """A step that the device has been given."""

    work: list[Work]
    slots: np.ndarray
    outputs: Outputs  # the next pass may overwrite them
    drawn: Tensor  # this and `routes` are the host's copies, and are valid once `fetched` has happened
    routes: Tensor | None
    fetched: torch.cuda.Event | None


class Executor:
    def __init__(self, model: LanguageModel, pages: int, max_length: int, record_routes: bool) -> None:
        spec = model.blueprint.spec
        self._model = model
        self._device = model.blueprint.device
        self._most_pages = pages_for(max_length)
        slots = (pages + 1) * PAGE
        parts, heads, size = spec.attention.cached
        self.cache = model.blueprint.empty(len(spec.layers), parts, slots, heads, size)
        # Slot by slot like the cache, so that they are found with it.
        self._routes = np.empty((slots, len(spec.routed_layers), spec.ffn.top_k), np.int16) if record_routes else None
        self._graphs: dict[int, tuple[Inputs, torch.cuda.CUDAGraph, Outputs]] = {}
        self._graph_pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None

    def launch(self, step: Step, after: Pass | None = None, agreed: Round | None = None) -> Pass:
        """A step that is scheduled ahead takes its tokens on the device, row by row, from the pass it comes `after`.

        In a team the step may be empty, and its kind and size are as `agreed`.
        """
        work = step.work
        if step.copies:
            self._copy_pages(*map(list, zip(*step.copies, strict=True)))
        tokens = None if after is None else after.outputs.drawn[0, : len(work)]
        only_decodes = agreed.only_decodes if agreed else step.only_decodes
        rows = agreed.most_tokens if agreed and only_decodes else max(len(work), 1)
        if self._graph_pool is not None and only_decodes:
            inputs, outputs = self._replay_graph(_graph_size(rows), work, tokens)
        else:
            pages = max((len(each.pages) for each in work), default=1)
            inputs = Inputs(max(step.tokens, rows), rows, pages, self._device)
            inputs.fill(work, tokens)
            outputs = self._forward(inputs, only_decodes)
        drawn = outputs.drawn.to("cpu", non_blocking=True, copy=True)
        routes = None if outputs.routes is None else outputs.routes.to("cpu", non_blocking=True, copy=True)
        fetched = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return Pass(work, inputs.slots.copy(), outputs, drawn, routes, fetched)

    def collect(self, launched: Pass) -> list[list[float]]:
        """Wait for the rows' tokens and log-probabilities, and give the completions any routes that they lack."""
        if launched.fetched is not None:
            launched.fetched.synchronize()
        if self._routes is not None and launched.routes is not None:
            self._routes[launched.slots] = launched.routes.numpy()
            for completion, pages, _, end in launched.work:
                if not completion.finished:  # one that was preempted keeps the routes that it was sampled with
                    places = np.arange(len(completion.routes), end)
                    completion.routes.extend(self._routes[np.array(pages)[places // PAGE] * PAGE + places % PAGE])
        return launched.drawn[:, : len(launched.work)].tolist()

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def _copy_pages(self, sources: list[int], targets: list[int]) -> None:
        read, written = to_device(np.array([sources, targets]), self._device)
        for layer in self.cache.unflatten(2, (-1, PAGE)):  # one at a time, since the pages pass through a temporary
            layer[:, written] = layer[:, read]
        if self._routes is not None:
            routes = self._routes.reshape(-1, PAGE, *self._routes.shape[1:])
            routes[targets] = routes[sources]

    def _replay_graph(self, size: int, work: list[Work], tokens: Tensor | None) -> tuple[Inputs, Outputs]:
        """For one token of each sequence."""
        if size in self._graphs:
            inputs, graph, outputs = self._graphs[size]
            inputs.fill(work, tokens)
            graph.replay()
            return inputs, outputs
        inputs = Inputs(size, size, self._most_pages, self._device)
        inputs.fill(work, tokens)
        outputs = self._forward(inputs, only_decodes=True)  # this also compiles the kernels, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with _without_collection(), torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            self._graphs[size] = inputs, graph, self._forward(inputs, only_decodes=True)
        return inputs, outputs

    def _forward(self, inputs: Inputs, only_decodes: bool) -> Outputs:
        model = self._model
        given = inputs.on_device
        sequences = Sequences(given.starts, given.lengths, inputs.queries, given.pages)
        chosen: list[Tensor] | None = None if self._routes is None else []
        batch = Batch(
            given.tokens, given.positions, sequences, self.cache, given.slots, chosen=chosen, fixed_size=only_decodes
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


def _graph_size(sequences: int) -> int:
    """Round up to a number with three binary digits, so that few graphs serve every batch and a fifth at most pads."""
    step = 1 << max(sequences.bit_length() - 3, 0)
    return -(-sequences // step) * step
