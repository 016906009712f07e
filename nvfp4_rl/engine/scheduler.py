"""Continuous batching: which tokens of which sequences the next step computes. No tensors here.

There is one kind of step. A sequence that is up to date computes its newest token. A newcomer computes all that the
cache lacks, in as many chunks as the budget makes of them. If all only decode, the step may add drafts to each.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from nvfp4_rl.engine.cache import CacheManager, Copies, Place
from nvfp4_rl.engine.requests import Completion, Request, Sets
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import PAGE


class Work(NamedTuple):
    """A sequence's tokens from `start` to `end`. A token is drawn after the last of them, and after each draft."""

    completion: Completion
    place: Place
    start: int
    end: int

    @property
    def queries(self) -> int:
        return self.end - self.start

    @property
    def extends(self) -> bool:
        """Whether its draws continue the sequence, which may have met a stop token after this was scheduled ahead."""
        return self.end == len(self.completion.tokens) and not self.completion.finished

    def moved(self, tokens: int) -> "Work":
        return Work(self.completion, self.place, self.start + tokens, self.end + tokens)


@dataclass
class Step:
    work: list[Work] = field(default_factory=list)
    copies: Copies = field(default_factory=Copies)
    tokens: int = 0  # that go in, beside any drafts
    only_decodes: bool = True  # then it has a CUDA graph
    drafts: int = 0  # for each sequence. The device guesses them, so the host knows only how many
    earlier_rows: list[int] = field(default_factory=list)  # if it is scheduled ahead: each work's in the step before

    def add(self, work: Work) -> None:
        self.work.append(work)
        self.tokens += work.queries

    @property
    def sets(self) -> Sets:
        return max((each.completion.request.sampling.sets for each in self.work), default=Sets.WHOLE)


@dataclass
class _Running:
    computed: int  # its tokens that the cache has, once the last step has run. Drafts count when they are accepted
    decoding: bool = False


class Scheduler:
    def __init__(self, cache: CacheManager, max_batch: int, max_positions: int = 1 << 30) -> None:
        self.running: dict[Completion, _Running] = {}  # oldest first
        self.waiting: deque[Completion] = deque()
        self.cache = cache
        self.preemptions = 0
        self._max_batch = max_batch
        self._max_positions = max_positions  # of the model
        self._short_of_room = False  # the first in line cannot start before a running sequence ends

    def add(self, request: Request) -> list[Completion]:
        if not request.prompt:
            raise UserError("a prompt has no tokens, so there is nothing to continue.")
        if request.max_tokens < 1:
            raise UserError(f"a response needs room for a token, and its limit is {request.max_tokens}.")
        if (needed := len(request.prompt) + request.max_tokens - 1) > self.cache.capacity:
            raise UserError(
                f"a prompt and its response need up to {needed} tokens of cache, "
                f"and rollout.cache_tokens gives {self.cache.capacity}."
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
                step.add(self._advance(completion, len(completion.tokens)))
        for completion, state in self.running.items():
            if not state.decoding and step.tokens < token_budget:
                self._prefill(completion, step, token_budget)
        self._admit(step, token_budget)
        step.copies = self.cache.finish_step()
        return step

    def schedule_ahead(self, pending: Step) -> Step | None:
        """Return the step after one whose tokens are not known yet, if the host can foresee it.

        It can if all running sequences go on with the last token that each draws. It lies where it would if no draft
        were accepted. The device moves it on by those that are, and then `accept_drafts` does so here.
        """
        may_admit = self.waiting and len(self.running) < self._max_batch and not self._short_of_room
        # A step that was itself scheduled ahead has rows for the sequences that have stopped since.
        rows = [row for row, each in enumerate(pending.work) if each.completion in self.running]
        going = [pending.work[row] for row in rows]
        if may_admit or len(going) != len(self.running) or not all(map(_goes_on, going)):
            return None
        if not self.reserve_beyond(going, pending.drafts + 1):
            return None
        work = [self._advance(each.completion, each.end + 1) for each in going]
        return Step(work, tokens=len(work), earlier_rows=rows)

    def reserve_beyond(self, work: list[Work], slots: int) -> bool:
        """Give each of its sequences so many slots after its tokens, if that preempts nobody."""
        ends = {each.completion: each.end + slots for each in work}
        return max(ends.values(), default=0) <= self._max_positions and self.cache.reserve(ends)

    def accept_drafts(self, accepted: dict[Completion, int], ahead: Step | None) -> None:
        """Keep the state of so many drafts of each. Later steps overwrite that of the others."""
        for completion, count in accepted.items():
            self.running[completion].computed += count
        if ahead:
            ahead.work = [work.moved(accepted.get(work.completion, 0)) for work in ahead.work]

    def take_back(self, ahead: Step) -> None:
        """Undo `schedule_ahead`."""
        for each in ahead.work:
            if each.completion in self.running:
                self.running[each.completion].computed = each.start

    def remove(self, completion: Completion) -> None:
        # Not its last token, which may be in a step ahead that is dropped.
        self.cache.close(completion, min(self.running.pop(completion).computed, len(completion.tokens) - 1))
        self._short_of_room = False

    def withdraw(self, completion: Completion) -> None:
        """Take one out of the line."""
        self.waiting.remove(completion)
        self._short_of_room = False

    def preempt_all(self, but_for_responding: bool = False) -> None:
        """If those that have a token go on, then a response whose tokens all have one version is still exact."""
        for completion in reversed(list(self.running)):
            if not (but_for_responding and completion.logprobs):
                self._preempt(completion)

    def _advance(self, completion: Completion, end: int) -> Work:
        state = self.running[completion]
        start, state.computed = state.computed, end
        return Work(completion, self.cache.advance(completion, start, end), start, end)

    def _make_room(self) -> None:
        """Give each running sequence slots for all its tokens. If those run out, the youngest waits again."""
        if self.cache.reserve({completion: len(completion.tokens) for completion in self.running}):
            return
        for completion in list(self.running):
            while completion in self.running and not self.cache.reserve({completion: len(completion.tokens)}):
                self._preempt(next(reversed(self.running)))
                self.preemptions += 1

    def _admit(self, step: Step, token_budget: int) -> None:
        """Start waiting sequences, in order. Those that need what this step computes keep their places for the next."""
        next_step: list[Completion] = []
        while self.waiting and step.tokens < token_budget:
            completion = self.waiting[0]
            places = len(self.running) + len(next_step)
            if places >= self._max_batch:
                break
            hit = self.cache.match(completion.tokens[:-1])  # the last token gives the logits
            if not self.cache.has_room(hit, len(completion.tokens), others=places):
                self._short_of_room = not next_step
                break
            self.waiting.popleft()
            if self.cache.is_ready(hit):
                self.cache.open(completion, hit, len(completion.tokens))
                self.running[completion] = _Running(computed=hit.length)
                self._prefill(completion, step, token_budget)
            else:
                next_step.append(completion)
        self.waiting.extendleft(reversed(next_step))

    def _prefill(self, completion: Completion, step: Step, token_budget: int) -> None:
        state = self.running[completion]
        shared = len(completion.request.prompt) - 1  # with the other samples of its prompt
        # A recurrent state can be copied only where a step ends.
        wanted = shared if self.cache.snapshots and state.computed < shared else len(completion.tokens)
        work = self._advance(completion, min(wanted, state.computed + token_budget - step.tokens))
        step.add(work)
        # Another newcomer may share a page that this one completes, and a graph reads earlier keys too soon for that.
        step.only_decodes &= work.queries == 1 and work.end % PAGE != 0
        completion.prefilled += work.queries
        state.decoding = work.end == len(completion.tokens)
        self.cache.commit(completion, work.end, fork=shared if work.start < shared <= work.end else None)

    def _preempt(self, completion: Completion) -> None:
        self.remove(completion)
        self.waiting.appendleft(completion)


def _goes_on(work: Work) -> bool:
    """Whether the token that the device draws is the sequence's next input, unless it stops the sequence."""
    completion = work.completion
    return work.end == len(completion.tokens) and len(completion.logprobs) + 1 < completion.request.max_tokens
