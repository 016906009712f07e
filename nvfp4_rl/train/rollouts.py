"""Which problems are played when, and which finished groups make up a step."""

import logging
from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.tasks.task import Task
from nvfp4_rl.train.samplers import Samplers

logger = logging.getLogger(__name__)


class Rollouts:
    """Problems are numbered along an endless, seeded order. The synchronous loop is the case of no staleness."""

    def __init__(self, recipe: Recipe, task: Task, samplers: Samplers, state: dict[str, Any] | None = None) -> None:
        self.samplers, self._recipe, self._task = samplers, recipe, task
        self._next: int = state["next"] if state else 0
        self._replay: list[int] = list(state["unused"]) if state else []
        self._started: dict[int, int] = {}  # number -> the version that it started with, until it is used
        self._finished: dict[int, Group] = {}

    def state(self) -> dict[str, Any]:
        """Episodes in flight are not saved: after a restart they are played again."""
        return {"next": self._next, "unused": sorted([*self._replay, *self._started])}

    def collect(self, version: int) -> tuple[list[Group], int]:
        """Return the groups to train on at `version`, and the number of uniform ones that were dropped.

        These are the oldest finished ones. It waits for any that would be too stale one step later.
        """
        rollout, algorithm, dropped = self._recipe.rollout, self._recipe.algorithm, 0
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
            if len(self._started) >= self._recipe.prompts_in_flight:
                self._receive()
        if droppable and dropped == droppable:
            logger.warning(f"Dropped {dropped} uniform groups, the limit of algorithm.max_refills: keeping the rest.")
        numbers = sorted(self._finished, key=lambda number: (number not in due, number))
        chosen = sorted(numbers[: max(rollout.prompts, len(due))])
        for number in chosen:
            del self._started[number]
        return [self._finished.pop(number) for number in chosen], dropped

    def evaluate(self) -> list[Group]:
        """Play the held-out problems, with the same seeds every time."""
        settings, problems = self._recipe.eval, self._task.held_out
        options = (settings.samples, settings.temperature, self._recipe.seed, True)
        self.samplers.start([Assignment(number, problem, *options) for number, problem in enumerate(problems)])
        groups: list[Group] = []
        while len(groups) < len(problems):
            groups += self._receive()
        return sorted(groups, key=lambda group: group.assignment.number)

    def _start_more(self, version: int) -> None:
        rollout, problems, assignments = self._recipe.rollout, self._task.train, []
        while len(self._started) < self._recipe.prompts_in_flight:
            if self._replay:
                number = self._replay.pop(0)
            else:
                number, self._next = self._next, self._next + 1
            problem = problems[shuffled_place(number, len(problems), self._recipe.seed)]
            assignments.append(Assignment(number, problem, rollout.samples, rollout.temperature, self._recipe.seed))
            self._started[number] = version
        self.samplers.start(assignments)

    def _receive(self) -> list[Group]:
        """Keep the training groups that arrive, and return the others."""
        groups = self.samplers.wait()
        self._finished |= {group.assignment.number: group for group in groups if not group.assignment.evaluating}
        return [group for group in groups if group.assignment.evaluating]


def shuffled_place(number: int, size: int, seed: int) -> int:
    """Return the `number`-th item's place, when `size` items are shuffled anew for each epoch."""
    epoch, place = divmod(number, size)
    return int(_permutation(size, seed, epoch)[place])


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
