"""The sampler: the trainer's own modules on one rank, with a paged KV cache and packed experts."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.backends.operands import PAGE, Sequences
from nvfp4_rl.config.recipe import PREFILL_TOKENS
from nvfp4_rl.engine.inputs import Inputs
from nvfp4_rl.engine.narrowing import draw_narrowed
from nvfp4_rl.engine.pages import pages_for
from nvfp4_rl.engine.releasable import ReleasableMemory
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.engine.scheduler import Scheduler, Step, Work
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_length: int  # of a prompt with its response
    cache_tokens: int
    step_tokens: int = PREFILL_TOKENS


class _Outputs(NamedTuple):
    drawn: Tensor  # [2, B] float64: the tokens and their log-probabilities, to be fetched together
    routes: Tensor | None  # [T, layers, top_k]
    hidden: Tensor  # [B, H]: what the logits were computed from


class Sampler:
    """A whole replica of the model. It has no weights until `weight_updates` gives it the trainer's."""

    def __init__(
        self,
        blueprint: Blueprint,
        pg_collection: Any,
        limits: Limits,
        record_routes: bool = False,
        releasable: bool = False,
    ) -> None:
        self.model = (
            LanguageModel(replace(blueprint, packed_only=True, value_head=False), pg_collection)
            .requires_grad_(False)
            .eval()
        )
        self.version: int | None = None
        self.limits = limits
        self.device = blueprint.device
        pages = pages_for(limits.cache_tokens)
        self.scheduler = Scheduler(pages, limits.max_batch)
        heads = blueprint.spec.attention
        shape = (len(blueprint.spec.layers), 2, (pages + 1) * PAGE, heads.kv_heads, heads.head_size)
        self._cache = torch.empty(shape, dtype=blueprint.dtype, device=self.device)
        # Slot by slot like the cache, so that they are found with it.
        routes_shape = (shape[2], shape[0], blueprint.spec.moe.top_k)
        self._routes = np.empty(routes_shape, np.int16) if record_routes else None
        tensors = [self._cache, *self.model.parameters(), *self.model.buffers()]
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self._memory = ReleasableMemory(tensors) if releasable and self.device.type == "cuda" else None
        self._graphs: dict[int, tuple[Inputs, torch.cuda.CUDAGraph, _Outputs]] = {}
        self._graph_pool = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def generate(self, requests: Iterable[Request]) -> list[list[Completion]]:
        groups = [self.submit(request) for request in requests]
        while self.busy:
            self.step()
        return groups

    def submit(self, request: Request) -> list[Completion]:
        if (length := len(request.prompt) + request.max_tokens) > self.limits.max_length:
            raise UserError(f"a prompt and its response may have {self.limits.max_length} tokens, not {length}.")
        return self.scheduler.add(request)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Run one pass: a token for all that decode, and a chunk for newcomers. Return those that finished."""
        if self.version is None:
            raise RuntimeError("the sampler has no weights: it is new, or has released its memory")
        step = self.scheduler.schedule(self.limits.step_tokens)
        outputs = self._run(step)
        tokens, logprobs = outputs.drawn.tolist()
        if not math.isfinite(sum(logprobs[: len(step.work)])):
            raise FloatingPointError("the sampler's logits are not finite: a weight or activation is NaN or inf")
        sampled = {
            row: each.completion for row, each in enumerate(step.work) if each.end == len(each.completion.tokens)
        }
        for row, token, logprob in draw_narrowed(self.model, outputs.hidden, sampled):
            tokens[row] = token
            logprobs[row] = logprob
        finished = []
        for row, completion in sampled.items():
            completion.add(int(tokens[row]), logprobs[row], self.version)
            if completion.finished:
                self.scheduler.remove(completion)
                finished.append(completion)
        return finished

    def release(self) -> None:
        """Give the cache's and the weights' memory back until the next weight update, if built `releasable`."""
        if self._memory:
            assert not self.scheduler.running
            self._memory.release()
            self.version = None

    @contextmanager
    def updating(self, version: int) -> Iterator[LanguageModel]:
        """Lend the model for writing new weights. This may happen between any two tokens."""
        if self._memory:
            self._memory.restore()
        yield self.model
        self.version = version
        self.scheduler.forget()
        if self.model.blueprint.exact:  # keys and values from older weights are not what the trainer computes
            self.scheduler.preempt_all()

    def _run(self, step: Step) -> _Outputs:
        work = step.work
        if step.copies:
            self._copy_pages(*map(list, zip(*step.copies, strict=True)))
        if self._graph_pool is not None and step.tokens == len(work):
            inputs, outputs = self._replay_graph(work)
        else:
            inputs = Inputs(step.tokens, len(work), max(len(each.pages) for each in work), self.device)
            inputs.fill(work)
            outputs = self._forward(inputs)
        if self._routes is not None and outputs.routes is not None:
            self._routes[inputs.slots] = outputs.routes.cpu().numpy()
            for each in work:  # one that was preempted keeps the routes that it was sampled with
                places = np.arange(len(each.completion.routes), each.end)
                slots = np.array(each.pages)[places // PAGE] * PAGE + places % PAGE
                each.completion.routes.extend(self._routes[slots])
        return outputs

    def _copy_pages(self, sources: list[int], targets: list[int]) -> None:
        pages = self._cache.unflatten(2, (-1, PAGE))
        pages[:, :, targets] = pages[:, :, sources]
        if self._routes is not None:
            routes = self._routes.reshape(-1, PAGE, *self._routes.shape[1:])
            routes[targets] = routes[sources]

    def _replay_graph(self, work: list[Work]) -> tuple[Inputs, _Outputs]:
        """For one token of each sequence."""
        size = _graph_size(len(work))
        if size in self._graphs:
            inputs, graph, outputs = self._graphs[size]
            inputs.fill(work)
            graph.replay()
            return inputs, outputs
        inputs = Inputs(size, size, pages_for(self.limits.max_length), self.device)
        inputs.fill(work)
        outputs = self._forward(inputs)  # this also compiles the kernels, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            self._graphs[size] = inputs, graph, self._forward(inputs)
        return inputs, outputs

    def _forward(self, inputs: Inputs) -> _Outputs:
        given = inputs.device
        sequences = Sequences(given.starts, given.lengths, inputs.most_queries, given.pages)
        chosen: list[Tensor] | None = None if self._routes is None else []
        hidden = self.model(Batch(given.tokens, given.positions, sequences, self._cache, given.slots, chosen=chosen))
        last = hidden[:, 0].index_select(0, given.rows)
        logits = self.model.logits(last)
        positions = given.positions.index_select(0, given.rows)
        backend = self.model.blueprint.backend
        tokens = backend.sample(logits, self.model.logit_temperature(given.temperatures), given.seeds, positions)
        scoring = self.model.logit_temperature(torch.where(given.temperatures > 0, given.temperatures, 1.0))
        drawn = torch.stack([tokens.double(), backend.score(logits, tokens, scoring).logprob.double()])
        return _Outputs(drawn, torch.stack(chosen, 1).short() if chosen else None, last)


def _graph_size(sequences: int) -> int:
    """Round up to a power of two or one and a half times one, so that few graphs serve every batch."""
    step = max(1 << max(sequences.bit_length() - 2, 0), 1)
    return -(-sequences // step) * step
