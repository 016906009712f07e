"""The sampler: the trainer's own modules, with a paged KV cache and packed experts."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from nvfp4_rl.drafters.interface import Drafter
from nvfp4_rl.engine.cache import CacheManager
from nvfp4_rl.engine.draft_count import DraftCount
from nvfp4_rl.engine.executor import Executor, PendingStep
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.lockstep import StepSync, sync_step
from nvfp4_rl.engine.releasable import ReleasableMemory
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.engine.scheduler import Scheduler, Step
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
        keeps_cache: bool = False,
        drafter: Callable[[LanguageModel], Drafter] | None = None,
    ) -> None:
        """Allocate it. One that `borrows_weights` keeps no memory for them, and is pointed to the trainer's tensors.

        One that `keeps_cache` lets running sequences attend to keys from older weights, as an inexact one always does.
        `drafter` builds one for the sampler's model.
        """
        blueprint = replace(blueprint, packed_only=True, value_head=False, adapters={})
        self.model = LanguageModel(blueprint, pg_collection).requires_grad_(False).eval()
        self.drafter = drafter(self.model).requires_grad_(False).eval() if drafter else None
        self.draft_count = DraftCount(min(limits.max_drafts, self.drafter.most_drafts)) if self.drafter else None
        self.borrows_weights = borrows_weights
        self._keeps_cache = keeps_cache or not blueprint.exact
        weights = [*self.model.parameters(), *self.model.buffers()]
        if borrows_weights:
            for tensor in weights:
                tensor.data = tensor.new_empty(0)
        self.version: int | None = None
        self.limits = limits
        self.device = blueprint.device
        sizes = limits.cache_sizes(blueprint.spec.states, has_drafter=drafter is not None)
        self.scheduler = Scheduler(CacheManager(sizes), limits.max_batch, blueprint.spec.max_positions)
        self.runs_ahead = self.device.type == "cuda"  # a CPU would gain nothing
        self.shares_experts = pg_collection.ep.size() > 1
        self._group = pg_collection.ep
        self._executor = Executor(self.model, self.drafter, limits, sizes, record_routes)
        self._ahead: PendingStep | None = None
        tensors = [*self._executor.states.tensors, *([] if borrows_weights else weights)]
        tensors += [*self.drafter.parameters(), *self.drafter.buffers()] if self.drafter else []
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self._memory = ReleasableMemory(tensors) if releasable and self.device.type == "cuda" else None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def is_releasable(self) -> bool:
        return self._memory is not None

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

    def abort(self, completion: Completion) -> None:
        """Drop one that has not finished. A step that is under way passes over its row."""
        completion.stopped = True
        if completion in self.scheduler.running:
            self._remove([completion])
        else:
            self.scheduler.withdraw(completion)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Run one step: the next tokens of all that decode, and a chunk for newcomers. Return those that finished.

        Where it can be foreseen, the next step is launched before this one's tokens are read.
        """
        if self.version is None:
            raise RuntimeError("the sampler has no weights: it is new, or has released its memory")
        current = self._ahead or self._launch(self.scheduler.schedule(self.limits.step_tokens))
        # A sync between the members of a group waits for the device, so nothing can run ahead of it.
        following = self.scheduler.schedule_ahead(current.step) if self.runs_ahead and not self.shares_experts else None
        self._ahead = None if following is None else self._launch(following, after=current)
        finished = self._add_tokens(current, self.version)
        self._remove(finished)
        return finished

    def run_idle_step(self) -> bool:
        """Lend this rank's experts to the other members' step. Return whether any had work."""
        return self.shares_experts and self._lend_experts(waits=False).most_sequences > 0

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
            self._take_back_the_step_ahead()
            self.scheduler.preempt_all()
            self._memory.release()
            self.version = None

    @contextmanager
    def updating(self, version: int) -> Iterator[LanguageModel]:
        """Lend the model for writing new weights. This may happen between any two tokens."""
        self._take_back_the_step_ahead()
        if self._memory:
            self._memory.restore()
        if self.drafter and self.version is None:
            self.drafter.restore()
        yield self.model
        self.version = version
        self.scheduler.cache.forget()
        # Keys and values from older weights are not what the trainer computes.
        self.scheduler.preempt_all(but_for_responding=self._keeps_cache)

    def _take_back_the_step_ahead(self) -> None:
        if self._ahead:
            self.scheduler.take_back(self._ahead.step)
            self._ahead = None

    @torch.no_grad()
    def _lend_experts(self, waits: bool) -> StepSync:
        sync = sync_step(self._group, self.device, Step(), waits)
        if sync.most_sequences:
            self._executor.launch(Step(drafts=sync.drafts), sync=sync)
        return sync

    def _remove(self, completions: list[Completion]) -> None:
        for completion in completions:
            self.scheduler.remove(completion)
        if not self.scheduler.running:  # the step ahead has only finished rows, and later steps overwrite its keys
            self._ahead = None

    def _launch(self, step: Step, after: PendingStep | None = None) -> PendingStep:
        wanted = self._drafts_for(step, after)
        sync = sync_step(self._group, self.device, step, False, wanted) if self.shares_experts else None
        step.drafts = sync.drafts if sync else wanted or 0
        return self._executor.launch(step, after=after, sync=sync)

    def _drafts_for(self, step: Step, after: PendingStep | None) -> int | None:
        """Return how many to draft, or None if it can have none."""
        if not (self.drafter and self.draft_count and step.only_decodes):
            return None
        slots = max(self.draft_count.most, self.drafter.reach) + (after.step.drafts if after else 0)
        return self.draft_count.choose() if self.scheduler.reserve_beyond(step.work, slots) else None

    def _add_tokens(self, launched: PendingStep, version: int) -> list[Completion]:
        """Give the completions what a step drew for them, and return those that it finished."""
        step = launched.step
        width = 1 + step.drafts
        extending = {row * width: work for row, work in enumerate(step.work) if work.extends}  # by their first draws
        tokens, logprobs, inputs, kept = self._executor.collect(launched)
        accepted = {}
        for first, (completion, *_) in extending.items():
            completion.passes += 1
            for draw in range(first, first + width):
                if not math.isfinite(logprobs[draw]):
                    raise FloatingPointError(
                        "the sampler's logits are not finite: a weight or activation is NaN or inf"
                    )
                completion.add(int(tokens[draw]), logprobs[draw], version)
                if kept and len(kept[draw]):
                    completion.kept.append(kept[draw])
                # The later draws followed a wrong guess, unless the next input was this token.
                if draw == first + step.drafts or inputs[draw + 1] != tokens[draw] or completion.finished:
                    break
            accepted[completion] = draw - first
        if step.drafts:
            self.scheduler.accept_drafts(accepted, self._ahead.step if self._ahead else None)
        if self.draft_count and launched.graph_size:
            seconds = None if launched.is_first else launched.clock.seconds
            self.draft_count.observe(launched.graph_size, step.drafts, list(accepted.values()), seconds)
        states = self._executor.states
        for completion, place, *_ in extending.values() if states.routes is not None else ():
            known = completion.routes  # one that was preempted keeps the routes that it was sampled with
            known.extend(states.routes_at(place.pages, range(len(known), len(completion.tokens) - 1)))
        return [completion for completion in accepted if completion.finished]
