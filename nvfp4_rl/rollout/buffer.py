"""Which problems are played when, and which finished groups make up a step."""

import logging
from collections.abc import Sequence
from typing import TypedDict

from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.recipe import Rollout
from nvfp4_rl.data.order import shuffled_place
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.rollout.episodes import Assignment, Group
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
        problems: Sequence[Problem],
        rollout: Rollout,
        algorithm: Algorithm,
        seed: int,
        state: BufferState | None = None,
    ) -> None:
        self.samplers = samplers
        self._problems = problems
        self._rollout = rollout
        self._algorithm = algorithm
        self._seed = seed
        self._next: int = state["next"] if state else 0
        self._replay: list[int] = list(state["unused"]) if state else []
        self._started: dict[int, int] = {}  # number -> the version that it started with, until it is used
        self._finished: dict[int, Group] = {}

    def state(self) -> BufferState:
        """Episodes in flight are not saved: after a restart they are played again."""
        return {"next": self._next, "unused": sorted([*self._replay, *self._started])}

    def collect(self, version: int) -> tuple[list[Group], int]:
        """Return the groups to train on at `version`, and the number of uniform ones that were dropped.

        These are the oldest finished ones. It waits for any that would be too stale one step later.
        """
        rollout = self._rollout
        algorithm = self._algorithm
        dropped = 0
        droppable = algorithm.max_refills * rollout.prompts if algorithm.drop_uniform_groups else 0
        while True:
            self._start_more(version)
            for number in sorted(self._finished):
                if dropped < droppable and self._finished[number].uniform:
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
        return [self._finished.pop(number) for number in chosen], dropped

    def evaluate(self, problems: Sequence[Problem], samples: int, temperature: float) -> list[Group]:
        """Play problems that are not trained on, with the same seeds every time."""
        self.samplers.start(
            [
                Assignment(number, problem, samples, temperature, self._seed, evaluating=True)
                for number, problem in enumerate(problems)
            ]
        )
        groups: list[Group] = []
        while len(groups) < len(problems):
            groups += self._receive()
        return sorted(groups, key=lambda group: group.assignment.number)

    def _start_more(self, version: int) -> None:
        rollout = self._rollout
        assignments = []
        while len(self._started) < rollout.prompts_in_flight:
            if self._replay:
                number = self._replay.pop(0)
            else:
                number = self._next
                self._next += 1
            problem = self._problems[shuffled_place(number, len(self._problems), self._seed)]
            assignments.append(Assignment(number, problem, rollout.samples, rollout.temperature, self._seed))
            self._started[number] = version
        self.samplers.start(assignments)

    def _receive(self) -> list[Group]:
        """Keep the training groups that arrive, and return the others."""
        groups = self.samplers.wait()
        self._finished |= {group.assignment.number: group for group in groups if not group.assignment.evaluating}
        return [group for group in groups if group.assignment.evaluating]
