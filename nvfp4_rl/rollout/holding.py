"""A trajectory's bulk stays on one rank, its holder. The others get what they need to make the same decisions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nvfp4_rl.distributed.world import World
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.rollout.episodes import Assignment, FailedEpisode, Group, Trajectory


class Announcer:
    """Tells all ranks of the groups that each has. Every rank makes the same calls."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._problems: dict[tuple[bool, str, int], Problem] = {}  # a row may be large, and every rank has it already

    def expect(self, assignments: Sequence[Assignment]) -> None:
        self._problems |= {assignment.key: assignment.problem for assignment in assignments}

    def announce(self, own: list[Group]) -> list[Group]:
        """Return every rank's groups, with the bulk of this one's only. An assignment's pieces come in one call."""
        world = self._world
        if world.size > 1:
            own = [_mapped(group, lambda trajectory: trajectory.held_by(world.rank)) for group in own]
        outlines = [_mapped(group, Trajectory.without_bulk) for group in own]
        by_rank = world.gather([[_with_problem(outline, Problem("")) for outline in outlines]])
        by_rank[world.rank] = own
        groups = [_with_problem(group, self._problems[group.assignment.key]) for part in by_rank for group in part]
        for key in {group.assignment.key for group in groups}:
            del self._problems[key]
        return groups


def on_first_rank[T](world: World, holders: Sequence[int | None], make: Callable[[int], T]) -> list[T]:
    """Call `make` with each place in `holders`, on that holder. Only rank 0 gets the results, in order.

    What has no holder is on every rank, and rank 0 makes it.
    """
    made = [(place, make(place)) for place, holder in enumerate(holders) if (holder or 0) == world.rank]
    if any(holders):
        made = world.exchange((0, pair) for pair in made)
    return [result for _, result in sorted(made, key=lambda pair: pair[0])]


def _mapped(group: Group, change: Callable[[Trajectory], Trajectory]) -> Group:
    failures = [FailedEpisode(failure.cause, list(map(change, failure.trajectories))) for failure in group.failures]
    return Group(group.assignment, list(map(change, group.trajectories)), failures)


def _with_problem(group: Group, problem: Problem) -> Group:
    return replace(group, assignment=replace(group.assignment, problem=problem))
