"""Which problems are played when, and which finished groups make up a step."""

import logging
from collections.abc import Sequence
from typing import TypedDict

from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.recipe import Rollout
from nvfp4_rl.data.task import HeldOutSet, Task
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.failures import Failures
from nvfp4_rl.rollout.placement import Samplers

logger = logging.getLogger(__name__)


class BufferState(TypedDict):
    next: int
    unused: list[int]


class GroupBuffer:
    """Problems are numbered along an endless, seeded order. The synchronous loop is the case of no staleness."""

    def __init__(
        self,
        samplers: Samplers,
        task: Task,
        rollout: Rollout,
        algorithm: Algorithm,
        seed: int,
        max_failed_share: float,
        state: BufferState | None = None,
    ) -> None:
        self.samplers = samplers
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

    def state(self) -> BufferState:
        """Episodes in flight are not saved: after a restart they are played again."""
        return {"next": self._next, "unused": sorted([*self._replay, *self._started])}

    def collect(self, version: int) -> tuple[list[Group], dict[str, int]]:
        """Return the groups to train on at `version`, and counts of what was left out.

        These are the oldest finished ones. It waits for any that would be too stale one step later.
        """
        rollout = self._rollout
        algorithm = self._algorithm
        dropped = 0
        droppable = algorithm.max_refills * rollout.prompts if algorithm.drop_uniform_groups else 0
        while True:
            self._start_more(version)
            for number in sorted(self._finished):
                if not self._finished[number].trajectories:  # all of its episodes failed
                    del self._finished[number], self._started[number]
                elif dropped < droppable and self._finished[number].uniform:
                    del self._finished[number], self._started[number]
                    dropped += 1
            due = {number for number, start in self._started.items() if version - start >= rollout.max_staleness}
            if len(self._finished) >= rollout.prompts and due <= self._finished.keys():
                break
            if len(self._started) >= rollout.prompts_in_flight:
                self._receive()
        if droppable and dropped == droppable:
            logger.warning(f"Dropped {dropped} uniform groups, the limit of algorithm.max_refills: keeping the rest.")
        numbers = sorted(self._finished, key=lambda number: (number not in due, number))
        chosen = sorted(numbers[: max(rollout.prompts, len(due))])
        for number in chosen:
            del self._started[number]
        left_out = {"dropped_groups": dropped, "failed_episodes": self._failures.report()}
        self._failures = self._new_tally()
        return [self._finished.pop(number) for number in chosen], left_out

    def evaluate(self, sets: Sequence[HeldOutSet], temperature: float, step: int) -> dict[str, list[Group]]:
        """Play problems that are not trained on, with the same seeds every time. Return the groups of each set."""
        assignments = [
            Assignment(number, problem, each.samples, temperature, self._seed, True, each.origin, step)
            for each in sets
            for number, problem in enumerate(each.problems)
        ]
        self.samplers.start(assignments)
        groups: list[Group] = []
        while len(groups) < len(assignments):
            groups += self._receive()
        groups.sort(key=lambda group: group.assignment.number)
        by_set = {}
        for each in sets:
            name = each.origin.name
            by_set[name] = [group for group in groups if group.assignment.origin.name == name]
            failures = Failures(f"the evaluation {name}".strip(), self._max_failed_share)
            failures.count(by_set[name])
            failures.report()
        return by_set

    def _start_more(self, version: int) -> None:
        rollout = self._rollout
        assignments = []
        while len(self._started) < rollout.prompts_in_flight:
            if self._replay:
                number = self._replay.pop(0)
            else:
                number = self._next
                self._next += 1
            if drawn := self._task.draw(number, self._seed):
                origin, problem = drawn
                assignments.append(
                    Assignment(
                        number, problem, rollout.samples, rollout.temperature, self._seed, False, origin, version
                    )
                )
                self._started[number] = version
        self.samplers.start(assignments)

    def _receive(self) -> list[Group]:
        """Keep the training groups that arrive, and return the others."""
        groups = self.samplers.wait()
        training = {group.assignment.number: group for group in groups if not group.assignment.evaluating}
        self._failures.count([training[number] for number in sorted(training)])
        self._finished |= training
        return [group for group in groups if group.assignment.evaluating]

    def _new_tally(self) -> Failures:
        return Failures("this step", self._max_failed_share, at_least=self._rollout.prompts * self._rollout.samples)
