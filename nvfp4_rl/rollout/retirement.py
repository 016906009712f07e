"""Problems that the policy always solves. Their groups have no advantage, so playing them again is wasted."""

from collections.abc import Iterable, Mapping

from nvfp4_rl.data.problems import digest
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.data.task import Task
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.errors import SettingError
from nvfp4_rl.rollout.correctness import correctness
from nvfp4_rl.rollout.episodes import Group


class Retirement:
    """Counts how many times in a row all of a problem's samples were right. With `after` at 0, none retires."""

    def __init__(self, task: Task, after: int, correct: str | None, streaks: Mapping[str, int]) -> None:
        """`correct` is the key `eval.correct`."""
        self._after = after
        self._correct = correct
        self._keys = {_key(each.origin, problem) for each in task.training for problem in each.usable} if after else ()
        self.streaks = dict(streaks)

    def has_retired(self, origin: SetSpec, problem: Problem) -> bool:
        return bool(self._after) and self.streaks.get(_key(origin, problem), 0) >= self._after

    def note(self, groups: Iterable[Group]) -> None:
        for group in groups if self._after else ():
            origin = group.assignment.origin
            attempts = [trajectory for trajectory in group.trajectories if trajectory.opened]
            is_right = correctness(attempts, origin.scoring, self._correct)
            key = _key(origin, group.assignment.problem)
            streak = self.streaks.pop(key, 0)
            if is_right and all(map(is_right, attempts)):
                self.streaks[key] = streak + 1

    def metrics(self) -> dict[str, int]:
        return {"retired_problems": self._count()} if self._after else {}

    def check_some_are_left(self) -> None:
        if self._after and self._count() >= len(self._keys):
            problem = f"all {len(self._keys):,} problems have retired. To go on, raise it, or branch to harder data."
            raise Stopped(SettingError("algorithm.retire_after", problem))

    def _count(self) -> int:
        return sum(streak >= self._after for streak in self.streaks.values())


def _key(origin: SetSpec, problem: Problem) -> str:
    return digest([origin.name, problem.prompt, problem.answer, problem.row])[:16]
