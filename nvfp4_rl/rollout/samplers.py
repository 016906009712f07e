"""Where episodes are played, as the trainer's ranks see it. Every one of them makes the same calls."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import World
from nvfp4_rl.drafters.block_weights import DrafterWeights
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.runner import EpisodeRunner
from nvfp4_rl.rollout.weight_updates import update_drafter, update_sampler

PLAY_FAILURES = (UserError, FloatingPointError, torch.OutOfMemoryError)  # they leave the trainer whole
# With staleness, colocated samplers play in rounds. After each they wait for the slowest, and say what has finished.
_ROUNDS_IN_A_STEP = 50
_SHORTEST_ROUND_SECONDS = 0.05


def strands_its_peers(sampler: Sampler, failure: Exception) -> bool:
    """Whether the other members of its expert-parallel group are left waiting: memory runs out within a pass."""
    return sampler.shares_experts and isinstance(failure, torch.OutOfMemoryError)


class Samplers(ABC):
    """All of a job's. A finished group has its headers on every rank, and each payload on one.

    Only the calls that wait raise `Stopped`, so a sampler's failure always finds the trainer between two steps.

    Attributes:
        drafter_weights: if they have a block drafter, where each `update` takes its weights from.
    """

    def __init__(self) -> None:
        self.drafter_weights: Callable[[], DrafterWeights] | None = None
        self._set_aside: list[Group] = []

    @abstractmethod
    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        """Give them the model's weights. Frozen ones are sent once, or again after a provisional update."""

    @abstractmethod
    def start(self, assignments: Sequence[Assignment]) -> None: ...

    def wait(self) -> list[Group]:
        """Return the started groups that have finished since the last call."""
        groups, self._set_aside = self._set_aside, []
        return groups or self._receive()

    def sample(self, assignments: Sequence[Assignment]) -> list[Group]:
        """Play these to their end, and return their groups in order. Others that finish meanwhile go to `wait`."""
        self.start(assignments)
        wanted = {assignment.key for assignment in assignments}
        groups: dict[object, Group] = {}
        while len(groups) < len(wanted):
            arrived = self._receive()
            groups |= {group.assignment.key: group for group in arrived if group.assignment.key in wanted}
            self._set_aside += [group for group in arrived if group.assignment.key not in wanted]
        return [groups[assignment.key] for assignment in assignments]

    def pause(self) -> None:  # noqa: B027
        """Make way for the trainer, until the next `update`."""

    def close(self) -> None:  # noqa: B027
        """End their workers."""

    @abstractmethod
    def _receive(self) -> list[Group]:
        """Wait until a group has finished, and return all that have."""


class LoadBalancer:
    """Spreads a prompt's samples over the samplers. Lengths go with the prompt, so whole ones would leave some idle."""

    def __init__(self, samplers: int, together: Callable[[Assignment], int]) -> None:
        """`together` gives the fewest of an assignment's samples that should share a sampler."""
        self._samplers = samplers
        self._together = together
        self._next = 0  # the sampler that wins a tie
        self._arrived: dict[tuple[bool, str, int], list[Group]] = {}

    def assign(self, assignments: Sequence[Assignment], in_turn: bool = False) -> list[list[Assignment]]:
        """Return each sampler's shards, in the order given. `in_turn` goes on where the last call ended."""
        if self._samplers == 1:
            return [list(assignments)]
        shards = [shard for assignment in assignments for shard in self._shards(assignment)]
        first = self._next if in_turn else 0
        loads = {(first + offset) % self._samplers: 0 for offset in range(self._samplers)}
        places_of: list[list[int]] = [[] for _ in loads]
        for place in sorted(range(len(shards)), key=lambda place: -len(shards[place].to_play)):
            sampler = min(loads, key=loads.__getitem__)
            places_of[sampler].append(place)
            loads[sampler] += len(shards[place].to_play)
            self._next = sampler + 1
        return [[shards[place] for place in sorted(own)] for own in places_of]

    def joined(self, shards: Sequence[Group]) -> list[Group]:
        """Return the groups that these shards complete."""
        groups = []
        for shard in shards:
            whole = replace(shard.assignment, shard=None)
            key = whole.key
            self._arrived.setdefault(key, []).append(shard)
            if sum(len(each.assignment.to_play) for each in self._arrived[key]) == whole.samples:
                parts = sorted(self._arrived.pop(key), key=lambda part: part.assignment.to_play.start)
                trajectories = [trajectory for part in parts for trajectory in part.trajectories]
                failures = [failure for part in parts for failure in part.failures]
                payloads = {key: payload for part in parts for key, payload in part.payloads.items()}
                groups.append(Group(whole, trajectories, failures, payloads))
        return groups

    def _shards(self, assignment: Assignment) -> list[Assignment]:
        """Cut it into equal shards, no more of them than there are samplers."""
        samples = assignment.samples
        least = min(max(self._together(assignment), -(-samples // self._samplers)), samples)
        size = next(size for size in range(least, samples + 1) if samples % size == 0)
        return [replace(assignment, shard=range(start, start + size)) for start in range(0, samples, size)]


class Announcer:
    """Tells all ranks the headers of the groups that each has played."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._problems: dict[tuple[bool, str, int], Problem] = {}  # a row may be large, and every rank has it already
        self._unplayed: Counter[tuple[bool, str, int]] = Counter()

    def expect(self, assignments: Sequence[Assignment]) -> None:
        self._problems |= {assignment.key: assignment.problem for assignment in assignments}
        self._unplayed.update({assignment.key: assignment.samples for assignment in assignments})

    def announce(self, own: list[Group]) -> list[Group]:
        """Return every rank's groups, with the payloads of this one's."""
        world = self._world
        for trajectory in (each for group in own for each in group.with_failed) if world.size > 1 else ():
            trajectory.owner = world.rank
        by_rank = world.gather([[replace(_with_problem(group, Problem("")), payloads={}) for group in own]])
        by_rank[world.rank] = own
        groups = [_with_problem(group, self._problems[group.assignment.key]) for part in by_rank for group in part]
        for shard in (group.assignment for group in groups):
            self._unplayed[shard.key] -= len(shard.to_play)
            if not self._unplayed[shard.key]:
                del self._problems[shard.key], self._unplayed[shard.key]
        return groups


def _with_problem(group: Group, problem: Problem) -> Group:
    return replace(group, assignment=replace(group.assignment, problem=problem))


class ColocatedSamplers(Samplers):
    """A sampler on every rank, taking turns with the trainer."""

    def __init__(
        self,
        world: World,
        runner: EpisodeRunner,
        balancer: LoadBalancer,
        frozen: frozenset[str],
        stop: StopSignal,
        carries_over: bool = False,
    ) -> None:
        """One that `carries_over` hands out groups as they finish. Its other episodes wait while the trainer runs."""
        super().__init__()
        self._balancer = balancer
        self._world = world
        self._announcer = Announcer(world)
        self._runner = runner
        self._frozen = frozen
        self._skipped: frozenset[str] = frozenset()
        self._stop = stop
        self._carries_over = carries_over
        self._updated_at = math.inf
        self._last_step_seconds = 0.0
        self.sampler = runner.sampler
        self._to_start: list[Assignment] = []

    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        update_sampler(self.sampler, model, version, self._skipped)
        update_drafter(self.sampler, self.drafter_weights)
        self._skipped = frozenset() if is_provisional else self._frozen
        now = time.monotonic()
        self._last_step_seconds, self._updated_at = now - self._updated_at, now

    def start(self, assignments: Sequence[Assignment]) -> None:
        self._announcer.expect(assignments)
        self._to_start += self._balancer.assign(assignments, in_turn=self._carries_over)[self._world.rank]

    def _receive(self) -> list[Group]:
        groups = self._play_a_round()
        while self._carries_over and not groups:
            groups = self._play_a_round()
        self._runner.pause()
        return groups

    def _round_seconds(self) -> float:
        if not self._carries_over:
            return math.inf
        step = max(self._last_step_seconds, time.monotonic() - self._updated_at)
        return max(step / _ROUNDS_IN_A_STEP, _SHORTEST_ROUND_SECONDS)

    def _play_a_round(self) -> list[Group]:
        groups = []
        failure = None
        try:
            while self._to_start:
                self._runner.start(self._to_start.pop(0))
            deadline = time.monotonic() + self._round_seconds()
            while self._runner.busy and not self._stop.received and time.monotonic() < deadline:
                groups += self._runner.step()
        except PLAY_FAILURES as error:
            if strands_its_peers(self.sampler, error):
                raise
            failure = error
        self.sampler.wait_for_peers()
        self._stop.check(self._world, failure)
        return self._balancer.joined(self._announcer.announce(groups))

    def pause(self) -> None:
        self.sampler.release()

    def close(self) -> None:
        self._runner.close()
