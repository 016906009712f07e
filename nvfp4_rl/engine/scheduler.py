"""Continuous batching over a paged cache: who runs, who waits, and which pages they hold. No tensors here."""

from collections import deque
from dataclasses import dataclass

from nvfp4_rl.backends.operands import PAGE
from nvfp4_rl.config.recipe import PREFILL_TOKENS
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.errors import UserError

SCRATCH_PAGE = 0  # takes the writes of the rows that pad a CUDA graph's batch


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class Admission:
    """Completions with the same tokens so far. They share full pages, and each has its own last one."""

    members: list[Completion]
    copies: list[tuple[int, int]]  # (from, to): pages to copy once the first member is prefilled


class Scheduler:
    def __init__(self, pages: int, max_batch: int) -> None:
        self.running: dict[Completion, list[int]] = {}  # with their pages, oldest first
        self.waiting: deque[list[Completion]] = deque()
        self.preemptions = 0
        self._capacity = pages
        self._max_batch = max_batch
        self._free = list(range(pages, SCRATCH_PAGE, -1))
        self._users = [0] * (pages + 1)

    def add(self, request: Request) -> list[Completion]:
        if not request.prompt:
            raise UserError("a prompt has no tokens, so there is nothing to continue.")
        if pages_for(needed := len(request.prompt) + request.max_tokens - 1) > self._capacity:
            raise UserError(
                f"a prompt and its response need up to {needed} tokens of cache, "
                f"and rollout.cache_tokens gives {self._capacity * PAGE}."
            )
        group = [Completion(request, index, list(request.prompt)) for index in range(len(request.seeds))]
        self.waiting.append(group)
        return list(group)

    def admit(self) -> list[Admission]:
        """Start as many waiting groups as fit, in order. A group is split only if it cannot fit whole."""
        admissions: list[Admission] = []
        budget = PREFILL_TOKENS
        while self.waiting:
            group = self.waiting[0]
            if admissions and len(group[0].tokens) > budget:  # the pass's memory is planned for no more
                break
            shared, rest = divmod(len(group[0].tokens), PAGE)
            # One spare page for each running sequence keeps a newcomer from being preempted at once.
            spare = len(self._free) - shared - len(self.running)
            room = min(self._max_batch - len(self.running), spare if self.running or rest else len(group))
            if room < len(group) and self.running:
                break
            members = group[:room]
            group[:] = group[room:]
            if not group:
                self.waiting.popleft()
            prefix = [self._take(len(members)) for _ in range(shared)]
            for member in members:
                self.running[member] = [*prefix, self._take(1)] if rest else list(prefix)
            first, *others = (self.running[member][-1] for member in members)
            admissions.append(Admission(members, [(first, other) for other in others if rest]))
            budget -= len(members[0].tokens)
        return admissions

    def make_room(self) -> None:
        """Give each running sequence a slot for its newest token. If pages run out, the youngest waits again."""
        for completion, pages in list(self.running.items()):
            while completion in self.running and len(completion.tokens) > len(pages) * PAGE:
                if self._free:
                    pages.append(self._take(1))
                else:
                    self._preempt_youngest()
                    self.preemptions += 1

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_youngest()

    def remove(self, completion: Completion) -> None:
        for page in self.running.pop(completion):
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)

    def _preempt_youngest(self) -> None:
        youngest = next(reversed(self.running))
        self.remove(youngest)
        self.waiting.appendleft([youngest])

    def _take(self, users: int) -> int:
        page = self._free.pop()
        self._users[page] = users
        return page
