"""Where episodes are played, as the trainer's ranks see it. Every one of them makes the same calls."""

from collections.abc import Sequence
from typing import Protocol

import torch

from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.rollout.dealing import Dealer
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.holding import Announcer
from nvfp4_rl.rollout.runner import EpisodeRunner
from nvfp4_rl.rollout.weight_updates import update_sampler

PLAY_FAILURES = (UserError, FloatingPointError, torch.OutOfMemoryError)  # they leave the trainer whole


def strands_a_team(sampler: Sampler, failure: Exception) -> bool:
    """Memory runs out within a pass, so the other members are left waiting in its collectives."""
    return sampler.has_team and isinstance(failure, torch.OutOfMemoryError)


class Samplers(Protocol):
    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        """Frozen weights are sent once, or again after a provisional update."""

    def start(self, assignments: Sequence[Assignment]) -> None: ...

    def wait(self) -> list[Group]:
        """Return the groups that have finished since the last call: at least one. One rank has each one's bulk.

        Only this call raises `Stopped`, so a sampler's failure always finds the trainer between two steps.
        """

    def pause(self) -> None:
        """The trainer is about to run, and the next call will be `update`."""

    def close(self) -> None: ...


class ColocatedSamplers:
    """A sampler on every rank, taking turns with the trainer."""

    def __init__(
        self, world: World, runner: EpisodeRunner, dealer: Dealer, frozen: frozenset[str], stop: StopSignal
    ) -> None:
        self._dealer = dealer
        self._world = world
        self._announcer = Announcer(world)
        self._runner = runner
        self._frozen = frozen
        self._skipped: frozenset[str] = frozenset()
        self._stop = stop
        self.sampler = runner.sampler
        self._to_start: list[Assignment] = []

    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        update_sampler(self.sampler, model, version, self._skipped)
        self._skipped = frozenset() if is_provisional else self._frozen

    def start(self, assignments: Sequence[Assignment]) -> None:
        self._announcer.expect(assignments)
        self._to_start += self._dealer.deal(assignments)[self._world.rank]

    def wait(self) -> list[Group]:
        groups = []
        failure = None
        try:
            while self._to_start:
                self._runner.start(self._to_start.pop(0))
            while self._runner.busy and not self._stop.received:
                groups += self._runner.step()
        except PLAY_FAILURES as error:
            if strands_a_team(self.sampler, error):
                raise
            failure = error
        self.sampler.wait_for_team()
        self._stop.check(self._world, failure)
        return self._dealer.joined(self._announcer.announce(groups))

    def pause(self) -> None:
        self.sampler.release()

    def close(self) -> None:
        self._runner.close()
