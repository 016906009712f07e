"""Playing problems that are not trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nvfp4_rl.data.task import HeldOutSet
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.failures import Failures


@dataclass(frozen=True)
class Evaluation:
    """Without a `temperature`, a lone sample is greedy and several are drawn at `training_temperature`."""

    sets: Sequence[HeldOutSet]
    temperature: float | None
    training_temperature: float
    seed: int
    max_failed_share: float

    def play(self, sample: Callable[[Sequence[Assignment]], list[Group]], step: int) -> dict[str, list[Group]]:
        """Return the groups of each set. Every call has the same seeds."""
        assignments = [
            Assignment(number, problem, each.samples, self._temperature_of(each), self.seed, True, each.origin, step)
            for each in self.sets
            for number, problem in enumerate(each.problems)
        ]
        by_set: dict[str, list[Group]] = {each.origin.name: [] for each in self.sets}
        for group in sample(assignments):
            by_set[group.assignment.origin.name].append(group)
        for name, groups in by_set.items():
            failures = Failures(f"the evaluation {name}".strip(), self.max_failed_share)
            failures.count(groups)
            failures.report()
        return by_set

    def _temperature_of(self, held_out: HeldOutSet) -> float:
        if self.temperature is not None:
            return self.temperature
        return self.training_temperature if held_out.samples > 1 else 0.0
