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
from nvfp4_rl.engine.inputs import Inputs
from nvfp4_rl.engine.narrowing import draw_narrowed
from nvfp4_rl.engine.releasable import ReleasableMemory
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.engine.scheduler import Admission, Scheduler, pages_for
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_length: int  # of a prompt with its response
    cache_tokens: int


class _Outputs(NamedTuple):
    drawn: Tensor  # [2, S] float64: the tokens and their log-probabilities, to be fetched together
    routes: Tensor | None  # [T, layers, top_k]
    hidden: Tensor  # [S, H]: what the logits were computed from


class Sampler:
    """A whole replica of the model. It has no weights until `weight_updates` gives it the trainer's."""

    def __init__(
        self, blueprint: Blueprint, groups: Any, limits: Limits, record_routes: bool = False, releasable: bool = False
    ) -> None:
        self.model = (
            LanguageModel(replace(blueprint, packed_only=True, value_head=False), groups).requires_grad_(False).eval()
        )
        self.version: int | None = None
        self.limits = limits
        self.device = blueprint.device
        self._record_routes = record_routes
        pages = pages_for(limits.cache_tokens)
        self.scheduler = Scheduler(pages, limits.max_batch)
        heads = blueprint.spec.attention
        shape = (len(blueprint.spec.layers), 2, (pages + 1) * PAGE, heads.kv_heads, heads.head_size)
        self._cache = torch.empty(shape, dtype=blueprint.dtype, device=self.device)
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
        """Prefill those that can start, or else add a token to all that run. Return those that finished."""
        if self.version is None:
            raise RuntimeError("the sampler has no weights: it is new, or has released its memory")
        if admissions := self.scheduler.admit():
            sampled, outputs = self._prefill(admissions)
        else:
            self.scheduler.make_room()
            sampled, outputs = self._decode()
        tokens, logprobs = (values[: len(sampled)] for values in outputs.drawn.tolist())
        if not math.isfinite(sum(logprobs)):
            raise FloatingPointError("the sampler's logits are not finite: a weight or activation is NaN or inf")
        for row, token, logprob in draw_narrowed(self.model, outputs.hidden, sampled):
            tokens[row] = token
            logprobs[row] = logprob
        finished = []
        for completion, token, logprob in zip(sampled, tokens, logprobs, strict=True):
            completion.add(int(token), logprob, self.version)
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
        if self.model.blueprint.exact:  # keys and values from older weights are not what the trainer computes
            self.scheduler.preempt_all()

    def _prefill(self, admissions: list[Admission]) -> tuple[list[Completion], _Outputs]:
        sampled = [member for admission in admissions for member in admission.members]
        lengths = [len(admission.members[0].tokens) for admission in admissions]
        inputs = Inputs(sum(lengths), len(lengths), len(sampled), pages_for(max(lengths)), self.device)
        inputs.fill_prefill(admissions, self.scheduler.running)
        outputs = self._forward(inputs)
        if copies := [copy for admission in admissions for copy in admission.copies]:
            sources, targets = torch.tensor(copies, device=self.device).T
            pages = self._cache.unflatten(2, (-1, PAGE))
            pages[:, :, targets] = pages[:, :, sources]
        if outputs.routes is not None:
            per_admission = np.split(outputs.routes.cpu().numpy(), np.cumsum(lengths[:-1], dtype=int))
            for admission, routes in zip(admissions, per_admission, strict=True):
                for member in admission.members:  # one that was preempted keeps the routes it was sampled with
                    member.routes.extend(routes[len(member.routes) :])
        return sampled, outputs

    def _decode(self) -> tuple[list[Completion], _Outputs]:
        running = self.scheduler.running
        size = len(running) if self._graph_pool is None else _graph_size(len(running))
        if size in self._graphs:
            inputs, graph, outputs = self._graphs[size]
            inputs.fill_decode(running)
            graph.replay()
        else:
            inputs = Inputs(size, size, size, pages_for(self.limits.max_length), self.device)
            inputs.fill_decode(running)
            outputs = self._forward(inputs)  # this also compiles the kernels, which a capture cannot
            if self._graph_pool is not None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
                    self._graphs[size] = inputs, graph, self._forward(inputs)
        if outputs.routes is not None:
            for completion, routes in zip(running, outputs.routes.cpu().numpy(), strict=False):
                completion.routes.append(routes)
        return list(running), outputs

    def _forward(self, inputs: Inputs) -> _Outputs:
        given = inputs.device
        sequences = Sequences(given.starts, given.lengths, inputs.most_queries, given.pages)
        chosen: list[Tensor] | None = [] if self._record_routes else None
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
