"""The sampler: the trainer's own modules, with a paged KV cache and packed experts."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from nvfp4_rl.engine.cache import CacheManager
from nvfp4_rl.engine.executor import Executor, PendingStep
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.lockstep import StepSync, sync_step
from nvfp4_rl.engine.releasable import ReleasableMemory
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.engine.scheduler import Scheduler, Step
from nvfp4_rl.engine.top_k_top_p import draw_truncated
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel


class Sampler:
    """A whole replica of the model, or in an expert-parallel group all but the other members' experts.

    It has no weights until `weight_updates` gives it the trainer's. A member of such a group must keep calling `step`
    or `run_idle_step`, until it calls `wait_for_peers`.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        pg_collection: Any,
        limits: Limits,
        record_routes: bool = False,
        releasable: bool = False,
        borrows_weights: bool = False,
    ) -> None:
        """Allocate it. One that `borrows_weights` keeps no memory for them, and is pointed to the trainer's tensors."""
        blueprint = replace(blueprint, packed_only=True, value_head=False, adapters={})
        self.model = LanguageModel(blueprint, pg_collection).requires_grad_(False).eval()
        self.borrows_weights = borrows_weights
        weights = [*self.model.parameters(), *self.model.buffers()]
        if borrows_weights:
            for tensor in weights:
                tensor.data = tensor.new_empty(0)
        self.version: int | None = None
        self.limits = limits
        self.device = blueprint.device
        self.scheduler = Scheduler(CacheManager(limits.cache_tokens), limits.max_batch)
        self.runs_ahead = self.device.type == "cuda"  # a CPU would gain nothing
        self.shares_experts = pg_collection.ep.size() > 1
        self._group = pg_collection.ep
        self._executor = Executor(self.model, limits, record_routes)
        self._ahead: PendingStep | None = None
        tensors = [*self._executor.states.layers, *([] if borrows_weights else weights)]
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self._memory = ReleasableMemory(tensors) if releasable and self.device.type == "cuda" else None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def generate(self, requests: Iterable[Request]) -> list[list[Completion]]:
        groups = [self.submit(request) for request in requests]
        while self.busy:
            self.step()
        self.wait_for_peers()
        return groups

    def submit(self, request: Request) -> list[Completion]:
        if (length := len(request.prompt) + request.max_tokens) > self.limits.max_length:
            raise UserError(f"a prompt and its response may have {self.limits.max_length} tokens, not {length}.")
        return self.scheduler.add(request)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Run one step: the next tokens of all that decode, and a chunk for newcomers. Return those that finished.

        Where it can be foreseen, the next step is launched before this one's tokens are read.
        """
        if self.version is None:
            raise RuntimeError("the sampler has no weights: it is new, or has released its memory")
        if self.shares_experts:  # a sync waits for the device, so nothing can run ahead
            step = self.scheduler.schedule(self.limits.step_tokens)
            current = self._executor.launch(step, sync=sync_step(self._group, self.device, step, waits=False))
        else:
            current = self._ahead or self._executor.launch(self.scheduler.schedule(self.limits.step_tokens))
            following = self.scheduler.schedule_ahead(current.work) if self.runs_ahead else None
            self._ahead = None if following is None else self._executor.launch(following, after=current)
        finished = self._add_tokens(current, self.version)
        for completion in finished:
            self.scheduler.remove(completion)
        if not self.scheduler.running:  # the step ahead has only finished rows, and later steps overwrite its keys
            self._ahead = None
        return finished

    def run_idle_step(self) -> bool:
        """Lend this rank's experts to the other members' step. Return whether any had work."""
        return self.shares_experts and self._lend_experts(waits=False).most_tokens > 0

    def wait_for_peers(self) -> None:
        """Run idle steps until all members have called this. Sequences that are under way stay as they are."""
        while self.shares_experts and not self._lend_experts(waits=True).all_wait:
            pass

    def close(self) -> None:
        """Drop the graphs: NCCL cannot shut down while one holds its collectives."""
        self._executor.drop_graphs()

    def release(self) -> None:
        """Give the cache's and the weights' memory back until the next weight update, if built `releasable`."""
        if self._memory:
            assert not self.scheduler.running
            self._memory.release()
            self.version = None

    @contextmanager
    def updating(self, version: int) -> Iterator[LanguageModel]:
        """Lend the model for writing new weights. This may happen between any two tokens."""
        if self._ahead:
            self.scheduler.take_back(self._ahead.work)
            self._ahead = None
        if self._memory:
            self._memory.restore()
        yield self.model
        self.version = version
        self.scheduler.cache.forget()
        if self.model.blueprint.exact:  # keys and values from older weights are not what the trainer computes
            self.scheduler.preempt_all()

    @torch.no_grad()
    def _lend_experts(self, waits: bool) -> StepSync:
        sync = sync_step(self._group, self.device, Step(), waits)
        if sync.most_tokens:
            self._executor.launch(Step(), sync=sync)
        return sync

    def _add_tokens(self, launched: PendingStep, version: int) -> list[Completion]:
        """Give the completions what a step drew for them, and return those that it finished."""
        tokens, logprobs = self._executor.collect(launched)
        if not math.isfinite(sum(logprobs)):
            raise FloatingPointError("the sampler's logits are not finite: a weight or activation is NaN or inf")
        extending = []  # each with the row of its first draw
        again: dict[int, tuple[Completion, int]] = {}  # the rows that top-k or top-p draw anew
        row = 0
        for work in launched.work:
            draws = 1 + len(work.drafts)
            if work.extends:
                extending.append((work, row))
                if work.completion.request.sampling.truncates:
                    again |= {row + offset: (work.completion, work.end - 1 + offset) for offset in range(draws)}
            row += draws
        for row, token, logprob in draw_truncated(self.model, launched.outputs.hidden, again):
            tokens[row] = token
            logprobs[row] = logprob
        for work, row in extending:
            work.completion.add(int(tokens[row]), logprobs[row], version)
            for later, draft in enumerate(work.drafts, row + 1):
                if work.completion.finished or draft != tokens[later - 1]:  # the later draws followed a wrong guess
                    break
                self.scheduler.accept_draft(work.completion)
                work.completion.add(int(tokens[later]), logprobs[later], version)
        states = self._executor.states
        for work, _ in extending if states.routes is not None else ():
            known = work.completion.routes  # one that was preempted keeps the routes that it was sampled with
            known.extend(states.routes_at(work.pages, range(len(known), len(work.completion.tokens) - 1)))
        return [work.completion for work, _ in extending if work.completion.finished]
