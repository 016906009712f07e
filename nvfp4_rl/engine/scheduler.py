"""Continuous batching: which tokens of which sequences the next pass computes. No tensors here.

There is one kind of step. A sequence that is up to date has one token to compute, and a newcomer has all that the cache
lacks, in as many chunks as the budget makes of them.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from nvfp4_rl.backends.operands import PAGE
from nvfp4_rl.engine.pages import Found, Pages, pages_for
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.errors import UserError


class Work(NamedTuple):
    completion: Completion
    pages: list[int]
    start: int
    end: int

    @property
    def draws(self) -> bool:
        """A sequence may have met its stop token after this was scheduled ahead."""
        return self.end == len(self.completion.tokens) and not self.completion.finished


@dataclass
class Step:
    work: list[Work] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to): pages to copy first, all at once
    tokens: int = 0

    @property
    def only_decodes(self) -> bool:
        return self.tokens == len(self.work)


@dataclass
class _Running:
    pages: list[int]
    computed: int  # its tokens that the cache has, once the last step has run
    decoding: bool = False
    reusable: bool = True  # false once a part of its cache is from older weights


class Scheduler:
    def __init__(self, pages: int, max_batch: int) -> None:
        self.running: dict[Completion, _Running] = {}  # oldest first
        self.waiting: deque[Completion] = deque()
        self.pages = Pages(pages)
        self.preemptions = 0
        self._max_batch = max_batch
        self._short_of_pages = False  # the first in line cannot start before a running sequence ends

    def add(self, request: Request) -> list[Completion]:
        if not request.prompt:
            raise UserError("a prompt has no tokens, so there is nothing to continue.")
        if request.max_tokens < 1:
            raise UserError(f"a response needs room for a token, and its limit is {request.max_tokens}.")
        if pages_for(needed := len(request.prompt) + request.max_tokens - 1) > self.pages.count:
            raise UserError(
                f"a prompt and its response need up to {needed} tokens of cache, "
                f"and rollout.cache_tokens gives {self.pages.count * PAGE}."
            )
        group = [Completion(request, index, list(request.prompt)) for index in range(len(request.seeds))]
        self.waiting.extend(group)
        return group

    def schedule(self, token_budget: int) -> Step:
        """Return a step that must run before the next call. Decoding comes first, and is never cut to the budget."""
        self._make_room()
        step = Step()
        for completion, state in self.running.items():
            if state.decoding:
                step.work.append(Work(completion, state.pages, state.computed, state.computed + 1))
                state.computed += 1
        step.tokens = len(step.work)
        unwritten: set[int] = set()
        for completion, state in self.running.items():
            if not state.decoding and step.tokens < token_budget:
                self._prefill(completion, step, token_budget, unwritten)
        self._admit(step, token_budget, unwritten)
        return step

    def schedule_ahead(self, pending: list[Work]) -> Step | None:
        """Return the step after one whose tokens are not known yet, if it is one more token for the same rows."""
        may_admit = self.waiting and len(self.running) < self._max_batch and not self._short_of_pages
        if may_admit or len(pending) != len(self.running) or not all(map(_goes_on, pending)):
            return None
        full = [each for each in pending if each.end == len(each.pages) * PAGE]
        if len(full) > self.pages.unused:
            return None
        for each in full:
            each.pages.append(self.pages.take())
        for each in pending:
            self.running[each.completion].computed += 1
        return Step([each._replace(start=each.end, end=each.end + 1) for each in pending], tokens=len(pending))

    def take_back(self, ahead: list[Work]) -> None:
        for each in ahead:
            if each.completion in self.running:
                self.running[each.completion].computed = each.start

    def remove(self, completion: Completion) -> None:
        state = self.running.pop(completion)
        if state.reusable:
            # Not its last token, which may be in a step ahead that is dropped.
            self.pages.remember(completion.tokens[:-1][: state.computed], state.pages)
        self.pages.release(state.pages)
        self._short_of_pages = False

    def forget(self) -> None:
        """Let no later sequence use what the cache holds now."""
        self.pages.forget()
        for state in self.running.values():
            state.reusable = False

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_youngest()

    def _make_room(self) -> None:
        """Give each running sequence a slot for its newest token. If pages run out, the youngest waits again."""
        full = [each for each, state in self.running.items() if len(each.tokens) > len(state.pages) * PAGE]
        for completion in full:
            while completion in self.running and not self.pages.unused:
                self._preempt_youngest()
                self.preemptions += 1
            if completion in self.running:
                self.running[completion].pages.append(self.pages.take())

    def _admit(self, step: Step, token_budget: int, unwritten: set[int]) -> None:
        """In order. Those that will copy a page which this step writes keep their places until the next.

        Whole pages can be shared at once, since a layer writes all its keys before it reads any.
        """
        next_step: list[Completion] = []
        while self.waiting and step.tokens < token_budget:
            completion = self.waiting[0]
            places = len(self.running) + len(next_step)
            if places >= self._max_batch:
                break
            found = self.pages.find(completion.tokens[:-1])  # the last token gives the logits
            needed = pages_for(len(completion.tokens)) - len(found.whole) + self.pages.unused_among(found.whole)
            # One spare page for each sequence keeps a newcomer from being preempted at once.
            if self.pages.unused < needed + places:
                self._short_of_pages = not next_step
                break
            self.waiting.popleft()
            if found.partial in unwritten:
                next_step.append(completion)
            else:
                self._start(completion, found, step)
                self._prefill(completion, step, token_budget, unwritten)
        self.waiting.extendleft(reversed(next_step))

    def _start(self, completion: Completion, found: Found, step: Step) -> None:
        self.pages.share(found.whole)
        own = [self.pages.take() for _ in range(pages_for(len(completion.tokens)) - len(found.whole))]
        if found.partial is not None:
            step.copies.append((found.partial, own[0]))
        self.running[completion] = _Running(found.whole + own, computed=found.length)

    def _prefill(self, completion: Completion, step: Step, token_budget: int, unwritten: set[int]) -> None:
        state = self.running[completion]
        start = state.computed
        end = min(len(completion.tokens), start + token_budget - step.tokens)
        step.work.append(Work(completion, state.pages, start, end))
        step.tokens += end - start
        completion.prefilled += end - start
        state.computed = end
        state.decoding = end == len(completion.tokens)
        if not state.reusable:
            return
        self.pages.remember(completion.tokens[: end - end % PAGE], state.pages)
        shared = len(completion.request.prompt) - 1  # with the other samples of its prompt
        if start < shared <= end:
            self.pages.remember(completion.tokens[:shared], state.pages)
            unwritten.add(state.pages[(shared - 1) // PAGE])

    def _preempt_youngest(self) -> None:
        youngest = next(reversed(self.running))
        self.remove(youngest)
        self.waiting.appendleft(youngest)


def _goes_on(work: Work) -> bool:
    """Whether the token that the device draws is the sequence's next input, unless it stops the sequence.

    With top-k or top-p it is not: the sampler draws again afterwards.
    """
    request = work.completion.request
    return work.draws and len(work.completion.logprobs) + 1 < request.max_tokens and not request.narrowing
