"""The sampler: the trainer's own modules, with a paged KV cache and packed experts."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from nvfp4_rl.config.recipe import PREFILL_TOKENS
from nvfp4_rl.engine.executor import Executor, Pass
from nvfp4_rl.engine.narrowing import draw_narrowed
from nvfp4_rl.engine.pages import pages_for
from nvfp4_rl.engine.releasable import ReleasableMemory
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.engine.scheduler import Scheduler, Step
from nvfp4_rl.engine.team import Round, agree
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_length: int  # of a prompt with its response
    cache_tokens: int
    step_tokens: int = PREFILL_TOKENS


class Sampler:
    """A whole replica of the model, or in a team all but the other members' experts.

    It has no weights until `weight_updates` gives it the trainer's. A member of a team must keep calling `step` or
    `help_team`, with work or without, until it calls `wait_for_team`.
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
        """One that `borrows_weights` keeps no memory for them, and is pointed to the trainer's tensors."""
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
        pages = pages_for(limits.cache_tokens)
        self.scheduler = Scheduler(pages, limits.max_batch)
        self.runs_ahead = self.device.type == "cuda"  # a CPU would gain nothing
        self.has_team = pg_collection.ep.size() > 1
        self._team = pg_collection.ep
        self._executor = Executor(self.model, pages, limits.max_length, record_routes)
        self._ahead: Pass | None = None
        tensors = [self._executor.cache] if borrows_weights else [self._executor.cache, *weights]
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self._memory = ReleasableMemory(tensors) if releasable and self.device.type == "cuda" else None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def generate(self, requests: Iterable[Request]) -> list[list[Completion]]:
        groups = [self.submit(request) for request in requests]
        while self.busy:
            self.step()
        self.wait_for_team()
        return groups

    def submit(self, request: Request) -> list[Completion]:
        if (length := len(request.prompt) + request.max_tokens) > self.limits.max_length:
            raise UserError(f"a prompt and its response may have {self.limits.max_length} tokens, not {length}.")
        return self.scheduler.add(request)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Run one pass: a token for all that decode, and a chunk for newcomers. Return those that finished.

        Where it can be foreseen, the next pass is launched before this one's tokens are read.
        """
        if self.version is None:
            raise RuntimeError("the sampler has no weights: it is new, or has released its memory")
        if self.has_team:  # agreeing waits for the device, so nothing can run ahead
            step = self.scheduler.schedule(self.limits.step_tokens)
            agreed = agree(self._team, self.device, step, waits=False)
            current = self._executor.launch(step, agreed=agreed)
        else:
            current = self._ahead or self._executor.launch(self.scheduler.schedule(self.limits.step_tokens))
            following = self.scheduler.schedule_ahead(current.work) if self.runs_ahead else None
            self._ahead = None if following is None else self._executor.launch(following, after=current)
        finished = self._add_tokens(current, self.version)
        for completion in finished:
            self.scheduler.remove(completion)
        if not self.scheduler.running:  # the pass ahead has only finished rows, and later passes overwrite its keys
            self._ahead = None
        return finished

    def help_team(self) -> bool:
        """Take part in one round with no work of this rank's own. Return whether another had some."""
        return self.has_team and self._lend_experts(waits=False).most_tokens > 0

    def wait_for_team(self) -> None:
        """Help until all members have called this. Sequences that are under way stay as they are."""
        while self.has_team and not self._lend_experts(waits=True).all_wait:
            pass

    def close(self) -> None:
        """NCCL cannot shut down while a graph holds its collectives."""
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
        self.scheduler.forget()
        if self.model.blueprint.exact:  # keys and values from older weights are not what the trainer computes
            self.scheduler.preempt_all()

    @torch.no_grad()
    def _lend_experts(self, waits: bool) -> Round:
        agreed = agree(self._team, self.device, Step(), waits)
        if agreed.most_tokens:
            self._executor.launch(Step(), agreed=agreed)
        return agreed

    def _add_tokens(self, launched: Pass, version: int) -> list[Completion]:
        tokens, logprobs = self._executor.collect(launched)
        if not math.isfinite(sum(logprobs)):
            raise FloatingPointError("the sampler's logits are not finite: a weight or activation is NaN or inf")
        sampled = {row: each.completion for row, each in enumerate(launched.work) if each.draws}
        for row, token, logprob in draw_narrowed(self.model, launched.outputs.hidden, sampled):
            tokens[row] = token
            logprobs[row] = logprob
        for row, completion in sampled.items():
            completion.add(int(tokens[row]), logprobs[row], version)
        return [completion for completion in sampled.values() if completion.finished]
