"""Samplers on ranks of their own, which go on while the trainer runs.

A sampler reads its messages between two tokens, and weights follow their announcement. The trainer's ranks form a
world without the samplers, so Megatron never waits for those.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.transport import Bridge
from nvfp4_rl.distributed.world import World
from nvfp4_rl.drafters.block import BlockDrafter
from nvfp4_rl.drafters.block_weights import DrafterWeights
from nvfp4_rl.errors import Outage
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.runner import EpisodeRunner
from nvfp4_rl.rollout.samplers import PLAY_FAILURES, Announcer, LoadBalancer, Samplers, strands_its_peers
from nvfp4_rl.rollout.weight_updates import empty_parts, gather_on_first_rank, load_weights

_POLL_SECONDS = 0.002


class RemoteSamplers(Samplers):
    def __init__(
        self,
        world: World,
        bridge: Bridge | None,
        balancer: LoadBalancer,
        plan: PrecisionPlan,
        frozen: frozenset[str],
        ep_size: int,
        stop: StopSignal,
    ) -> None:
        """Only the trainer's first rank has the `bridge`, so it owns every payload."""
        super().__init__()
        self._world = world
        self._announcer = Announcer(world)
        self._bridge = bridge
        self._stop = stop
        self._plan = plan
        self._frozen = frozen
        self._ep_size = ep_size
        self._skipped: frozenset[str] = frozenset()
        self._ranks = range(1, bridge.ranks.size if bridge else 1)
        self._balancer = balancer
        self._failure: Exception | None = None  # kept for `wait`
        self._is_updating = False  # if an error leaves this set, the samplers wait for weights and read no message

    def update(self, model: LanguageModel, version: int, is_provisional: bool = False) -> None:
        self._is_updating = True
        self._tell_all(("weights", (version, self._skipped)))
        for parts in gather_on_first_rank(model, self._plan, self._skipped, self._ep_size):
            self._broadcast(parts)
        if self.drafter_weights:
            self._broadcast(list(self.drafter_weights()))
        self._is_updating = False
        self._skipped = frozenset() if is_provisional else self._frozen

    def start(self, assignments: Sequence[Assignment]) -> None:
        self._announcer.expect(assignments)
        if self._bridge:
            for rank, shards in zip(self._ranks, self._balancer.assign(assignments, in_turn=True), strict=True):
                for shard in shards:
                    self._bridge.send(rank, ("play", shard))

    def _receive(self) -> list[Group]:
        groups: list[Group] = []
        if self._bridge and not self._failure:
            try:
                groups = self._next_groups(self._bridge)
            except (Outage, *PLAY_FAILURES) as failure:
                self._failure = failure
        self._stop.check(self._world, self._failure)
        return self._announcer.announce(groups)

    def close(self) -> None:
        self._tell_all(("stop", None))
        if self._bridge and not (self._is_updating or isinstance(self._failure, Outage)):
            self._bridge.wait_until_all_have_left(self._stop)

    def _next_groups(self, bridge: Bridge) -> list[Group]:
        while not self._stop.received:
            messages = list(bridge.received())
            for message in messages:
                if isinstance(message, PLAY_FAILURES):
                    raise message
            if groups := self._balancer.joined(messages):
                return groups
            bridge.check_beats(self._stop)
            time.sleep(_POLL_SECONDS)
        return []

    def _broadcast(self, parts: list[Tensor]) -> None:
        if self._bridge and not self._failure:  # the other ranks need this one to go on in any case
            try:
                self._bridge.broadcast(parts, partial(self._bridge.check_beats, self._stop))
            except Outage as outage:
                self._failure = outage

    def _tell_all(self, message: object) -> None:
        if self._bridge:
            for rank in self._ranks:
                self._bridge.send(rank, message)


def serve(runner: EpisodeRunner, bridge: Bridge) -> None:
    """A sampler rank's whole life. After a failed episode it still takes weights, until the trainer has saved."""
    try:
        with bridge.beating():
            _serve(runner, bridge)
    except dist.DistNetworkError:
        raise Outage("the trainer has ended: see the first node's log.") from None
    finally:
        runner.close()


def _serve(runner: EpisodeRunner, bridge: Bridge) -> None:
    sampler = runner.sampler
    failed = False
    while True:
        assignments = []
        for kind, content in bridge.received():
            if kind == "play":
                assignments.append(content)
                continue
            sampler.wait_for_peers()  # whose members all get this message, and act on it after the same pass
            if kind == "stop":
                return
            _receive_weights(runner, bridge, *content)
        if failed or not (assignments or runner.busy):
            if not sampler.run_idle_step():
                time.sleep(_POLL_SECONDS)
            continue
        try:
            for assignment in assignments:
                runner.start(assignment)
            for group in runner.step():
                bridge.send(0, group)
        except PLAY_FAILURES as error:
            bridge.send(0, error)
            if strands_its_peers(sampler, error):
                raise
            failed = True


def _receive_weights(runner: EpisodeRunner, bridge: Bridge, version: int, skipped: frozenset[str]) -> None:
    with runner.sampler.updating(version) as model:
        load_weights(model, _arriving(model, bridge, skipped))
    if isinstance(drafter := runner.sampler.drafter, BlockDrafter):
        arriving = DrafterWeights.blank(drafter.spec, runner.sampler.device)
        bridge.broadcast(list(arriving))
        drafter.load(arriving)


def _arriving(model: LanguageModel, bridge: Bridge, skipped: frozenset[str]) -> Iterator[tuple[str, list[Tensor]]]:
    """The other end of `gather_on_first_rank`.

    Every share of the experts passes every sampler. That takes no longer, since one rank sends them all.
    """
    plan = model.blueprint.plan
    ep_group = model.pg_collection.ep
    for name, choice in plan.choices.items():
        if name in skipped:
            continue
        is_shared_out = choice.weight.is_routed
        for share in range(ep_group.size() if is_shared_out else 1):
            parts = bridge.broadcast(empty_parts(choice, plan, model.blueprint, ep_group.size()))
            if share == ep_group.rank() or not is_shared_out:
                yield name, parts
            del parts  # or it would outlive the next one's allocation
