"""Which problems are played when, and which finished groups make up a step."""

import logging
import math
from collections.abc import Sequence
from typing import NotRequired, Protocol, TypedDict

from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.recipe import Rollout
from nvfp4_rl.data.task import Task
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.failures import Failures
from nvfp4_rl.rollout.retirement import Retirement

logger = logging.getLogger(__name__)


class GroupSource(Protocol):
    """What the buffer needs of a policy, or of its samplers."""

    def start(self, assignments: Sequence[Assignment]) -> None: ...

    def wait(self) -> list[Group]: ...


class BufferState(TypedDict):
    next: int
    unused: list[int]
    streaks: NotRequired[dict[str, int]]  # of `Retirement`


class GroupBuffer:
    """Starts problems in an endless, seeded order, and hands out their groups. A synchronous loop has no staleness."""

    def __init__(
        self,
        source: GroupSource,
        task: Task,
        rollout: Rollout,
        algorithm: Algorithm,
        seed: int,
        max_failed_share: float,
        state: BufferState | None = None,
        correct: str | None = None,
    ) -> None:
        self._source = source
        self._task = task
        self._rollout = rollout
        self._algorithm = algorithm
        self._seed = seed
        self._max_failed_share = max_failed_share
        self._failures = self._new_tally()
        self._next: int = state["next"] if state else 0
        self._replay: list[int] = list(state["unused"]) if state else []
        self._started: dict[int, int] = {}  # number -> the version that it started with, until it is used
        self._finished: dict[int, Group] = {}
        self._spares: dict[int, Group | None] = {}  # played before their turn; None until they arrive
        self._prefilled = 0
        self._retirement = Retirement(task, algorithm.retire_after, correct, state.get("streaks", {}) if state else {})

    def state(self) -> BufferState:
        """Return its place in the data. Episodes in flight are not saved: after a restart they are played again."""
        state: BufferState = {"next": self._next, "unused": sorted([*self._replay, *self._started])}
        if streaks := self._retirement.streaks:
            state["streaks"] = dict(streaks)
        return state

    def collect(self, version: int) -> tuple[list[Group], dict[str, int]]:
        """Return the groups to train on at `version`, and counts of the work behind them.

        These are the oldest finished ones. It waits for any that would be too stale one step later.
        """
        rollout = self._rollout
        algorithm = self._algorithm
        self._retirement.check_some_are_left()
        uniform: list[Group] = []
        droppable = algorithm.max_refills * rollout.prompts if algorithm.drop_uniform_groups else 0
        while True:
            self._start_more(version, len(uniform))
            for number in sorted(self._finished):
                if not self._finished[number].trajectories:  # all of its episodes failed
                    del self._finished[number], self._started[number]
                elif len(uniform) < droppable and self._finished[number].uniform:
                    uniform.append(self._finished.pop(number))
                    del self._started[number]
            due = {number for number, start in self._started.items() if version - start >= rollout.max_staleness}
            if len(self._finished) >= rollout.prompts and due <= self._finished.keys():
                break
            if len(self._started) >= rollout.prompts_in_flight:
                self._receive()
        while None in self._spares.values():
            self._receive()
        self._spares.clear()
        dropped = len(uniform)
        if droppable and dropped == droppable:
            logger.warning(f"Dropped {dropped} uniform groups, the limit of algorithm.max_refills: keeping the rest.")
        numbers = sorted(self._finished, key=lambda number: (number not in due, number))
        chosen = sorted(numbers[: max(rollout.prompts, len(due))])
        for number in chosen:
            del self._started[number]
        groups = [self._finished.pop(number) for number in chosen]
        self._retirement.note([*uniform, *groups])
        counts = {
            "dropped_groups": dropped,
            "failed_episodes": self._failures.report(),
            "prefill_tokens": self._prefilled,
        }
        self._failures = self._new_tally()
        self._prefilled = 0
        return groups, counts | self._retirement.metrics()

    def _start_more(self, version: int, dropped: int) -> None:
        kept = len(self._finished)
        assignments = []
        while len(self._started) < self._rollout.prompts_in_flight:
            if self._replay:
                number = self._replay.pop(0)
            else:
                number = self._next
                self._next += 1
            if assignment := self._assignment(number, version):
                self._started[number] = version
                if number not in self._spares:
                    assignments.append(assignment)
                elif group := self._spares.pop(number):
                    self._accept([group])
        if assignments and dropped and not self._rollout.max_staleness:
            assignments += self._spare_assignments(len(assignments), max(kept, 1) / (kept + dropped), version)
        self._source.start(assignments)

    def _spare_assignments(self, needed: int, kept_share: float, version: int) -> list[Assignment]:
        """Return the next problems, to play along with refills in case those drop too. A round waits for its longest.

        A spare counts only when its turn comes, and is played again if that is in a later step. So it changes nothing.
        """
        wanted = min(math.ceil((needed + math.sqrt(needed)) / kept_share), self._rollout.prompts)
        numbers = (number for number in range(self._next, self._next + wanted - needed) if number not in self._spares)
        spares = [assignment for number in numbers if (assignment := self._assignment(number, version))]
        self._spares |= dict.fromkeys(assignment.number for assignment in spares)
        return spares

    def _assignment(self, number: int, version: int) -> Assignment | None:
        if (drawn := self._task.draw(number, self._seed)) is None or self._retirement.has_retired(*drawn):
            return None
        origin, problem = drawn
        rollout = self._rollout
        return Assignment(
            number, problem, rollout.samples, rollout.temperature, self._seed, origin=origin, step=version
        )

    def _receive(self) -> None:
        groups = sorted(self._source.wait(), key=lambda group: group.assignment.number)
        self._prefilled += sum(group.prefilled for group in groups)
        self._accept([group for group in groups if group.assignment.number not in self._spares])
        self._spares |= {group.assignment.number: group for group in groups if group.assignment.number in self._spares}

    def _accept(self, groups: list[Group]) -> None:
        self._failures.count(groups)
        self._finished |= {group.assignment.number: group for group in groups}

    def _new_tally(self) -> Failures:
        return Failures("this step", self._max_failed_share, at_least=self._rollout.prompts * self._rollout.samples)
