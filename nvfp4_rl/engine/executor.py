"""Runs the scheduler's steps on the model. It owns the layers' states and the CUDA graphs, and never waits unasked."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import Recurrence, Sequences
from nvfp4_rl.drafters.interface import Drafter, Pass
from nvfp4_rl.engine.clock import Clock
from nvfp4_rl.engine.drawing import draw
from nvfp4_rl.engine.inputs import Inputs, Shape
from nvfp4_rl.engine.limits import CacheSizes, Limits
from nvfp4_rl.engine.lockstep import StepSync
from nvfp4_rl.engine.pages import pages_for
from nvfp4_rl.engine.scheduler import Step
from nvfp4_rl.engine.states import States
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.language_model import LanguageModel


class Outputs(NamedTuple):
    drawn: Tensor  # [3, draws] float64, fetched together: each draw's token and log-probability, and the token before
    kept: tuple[Tensor, ...]  # if any row records its set: [draws, MOST_KEPT] tokens, and [draws] sizes
    last_tokens: Tensor  # [B]: where each sequence goes on from
    accepted: Tensor | None  # [B]: how many of its drafts equal the draws
    routes: tuple[Tensor, ...]  # if they are recorded: [T] slots, and [T, layers, top_k] experts


class Draws(NamedTuple):
    """A step's, on the host."""

    tokens: list[float]
    logprobs: list[float]
    inputs: list[float]  # the token before each
    kept: list[np.ndarray]  # if any row records its set: each draw's, which is empty for other rows


class PendingStep(NamedTuple):
    """A step that the device has been given."""

    step: Step
    outputs: Outputs  # the next step may overwrite them
    fetched: list[list[Tensor]]  # the host's `[drawn]`, `kept` and `routes`, which are valid once the clock has stopped
    clock: Clock
    graph_size: int | None  # of a decoding step: its sequences, with the padding
    is_first: bool  # of its shape, so that its time is not the usual one


class Executor:
    def __init__(
        self, model: LanguageModel, drafter: Drafter | None, limits: Limits, sizes: CacheSizes, record_routes: bool
    ) -> None:
        self._model = model
        self._drafter = drafter
        self._sizes = sizes
        self._device = model.blueprint.device
        # Near its end, a sequence can have the drafts of two steps beyond its last token.
        self._most_pages = pages_for(limits.max_length + (2 * PAGE if drafter else 0))
        self.states = States(model.blueprint, drafter.states if drafter else (), sizes, record_routes)
        self._graphs: dict[Shape, tuple[Inputs, torch.cuda.CUDAGraph, Outputs]] = {}
        self._graph_pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None

    def launch(self, step: Step, after: PendingStep | None = None, sync: StepSync | None = None) -> PendingStep:
        """Give a step to the device. One that is scheduled ahead takes its tokens from the step it comes `after`.

        In an expert-parallel group the step may be empty, and `sync` decides its shape.
        """
        self.states.before_step(step.copies)
        decodes = sync.all_decode if sync else step.only_decodes
        has_graph = decodes and self._graph_pool is not None
        shape = self._shape(step, sync, decodes, has_graph)._replace(sets=sync.sets if sync else step.sets)
        recorded = self._graphs.get(shape) if has_graph else None
        inputs = recorded[0] if recorded else Inputs(shape, self._sizes, self._device)
        inputs.fill(step)
        if after:
            inputs.follow(len(step.work), after.outputs.last_tokens, after.outputs.accepted)
        clock = Clock(self._device)
        if recorded:
            _, graph, outputs = recorded
            graph.replay()
        else:
            outputs = self._forward(
                inputs, fixed_size=decodes
            )  # this also compiles the kernels, which a capture cannot
        self.states.after_step(step.copies)
        wanted = ((outputs.drawn,), outputs.kept, outputs.routes)
        fetched = [[each.to("cpu", non_blocking=True, copy=True) for each in group] for group in wanted]
        clock.stop()
        is_first = has_graph and not recorded
        if is_first:
            self._record(shape, inputs)
        return PendingStep(step, outputs, fetched, clock, shape.sequences if decodes else None, is_first)

    def collect(self, launched: PendingStep) -> Draws:
        """Wait for a step."""
        launched.clock.wait()
        [drawn], kept, routes = launched.fetched
        if self.states.routes is not None and routes:
            slots, experts = routes
            self.states.routes[slots.numpy()] = experts.numpy()
        used = len(launched.step.work) * (1 + launched.step.drafts)
        tokens, logprobs, inputs = drawn[:, :used].tolist()
        padded, sizes = (kept[0].numpy(), kept[1][:used].tolist()) if kept else (np.empty(0), [])
        return Draws(tokens, logprobs, inputs, [padded[row, :size] for row, size in enumerate(sizes)])

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def _shape(self, step: Step, sync: StepSync | None, decodes: bool, has_graph: bool) -> Shape:
        """Members of a group that all decode pad their steps to the largest. An idle one serves the others."""
        pages = max((len(each.place.pages) for each in step.work), default=1)
        if not decodes:
            return Shape(step.tokens or 1, len(step.work) or 1, len(step.work) or 1, pages)
        sequences = sync.most_sequences if sync else len(step.work) or 1
        if has_graph:
            return Shape.of_decoding(_graph_size(sequences), 1 + step.drafts, self._most_pages)
        return Shape.of_decoding(sequences, 1 + step.drafts, pages)

    def _record(self, shape: Shape, inputs: Inputs) -> None:
        graph = torch.cuda.CUDAGraph()
        with _without_collection(), torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            self._graphs[shape] = inputs, graph, self._forward(inputs, fixed_size=True)

    def _forward(self, inputs: Inputs, fixed_size: bool) -> Outputs:
        """Draft, run the policy, draw a token after each draft, and find how many drafts equal the draws."""
        given, width, drafter = inputs.on_device, inputs.width, self._drafter
        if drafter and width > 1:
            given.tokens.view(-1, width)[:, 1:] = drafter.propose(inputs.anchors, width - 1, self.states.drafter)
        recurrence = Recurrence(*given.recurrence) if self._sizes.slots else None
        sequences = Sequences(given.starts, given.lengths, inputs.queries, pages=given.pages, recurrence=recurrence)
        batch = Batch(
            given.tokens,
            given.positions,
            sequences,
            windows=(replace(sequences, pages=given.window_pages), given.window_slots)
            if self._sizes.window_pages
            else None,
            states=self.states.layers,
            slots=given.slots,
            chosen=None if self.states.routes is None else [],
            taps=dict.fromkeys(drafter.taps if drafter else ()),
            fixed_size=fixed_size,
        )
        every = self._model(batch)[:, 0]
        hidden, positions, before = (
            each if fixed_size else each.index_select(0, given.rows) for each in (every, given.positions, given.tokens)
        )
        tokens, logprobs, kept = draw(self._model, hidden, positions, inputs)

        last_rows, last_tokens, accepted = given.rows, tokens, None
        if width > 1:
            is_right = before.view(-1, width)[:, 1:] == tokens.view(-1, width)[:, :-1]
            accepted = is_right.cumprod(1).sum(1, dtype=torch.int32)
            last_rows = given.starts[:-1] + accepted
            last_tokens = tokens[last_rows]
        if drafter:
            after = last_tokens if fixed_size else last_tokens.where(given.following < 0, given.following)
            drafter.absorb(Pass(batch, every, given.owners, given.groups, last_rows, after), self.states.drafter)
        routes = (given.slots, torch.stack(batch.chosen, 1).short()) if batch.chosen else ()
        drawn = torch.stack([each.double() for each in (tokens, logprobs, before)])
        return Outputs(drawn, kept, last_tokens, accepted, routes)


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
