"""Samplers on ranks of their own, which go on while the trainer runs.

The trainer's first rank and the samplers exchange messages through queues in the job's store, which a sampler
reads between two tokens. Weights follow their announcement as broadcasts. The trainer's ranks form a world
without the samplers, so Megatron never waits for those.
"""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from threading import Thread
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.errors import Outage
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.parallel import Rendezvous, World
from nvfp4_rl.precision.policy import Policy
from nvfp4_rl.rollout.episodes import Assignment, Group, Player
from nvfp4_rl.rollout.weight_updates import empty_parts, gather_weights, load_weights
from nvfp4_rl.train.samplers import PLAY_FAILURES
from nvfp4_rl.train.stopping import StopSignal

_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MiB
_POLL_SECONDS = 0.002
_TRANSFER_POLL_SECONDS = 0.0001
_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 45.0
_SILENT_SECONDS_WHEN_STOPPING = 5.0  # after SIGTERM, torchrun leaves the trainer 30 seconds to save


class Bridge:
    """Rank 0 is the trainer's first rank, and the others are samplers."""

    def __init__(self, ranks: Rendezvous, device: torch.device) -> None:
        self.ranks = ranks
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self._backend = backend(dist.PrefixStore("weights", ranks.store), ranks.rank, ranks.size, ranks.timeout)
        self._heard: dict[int, tuple[int, float]] = {}  # each sampler's last beat, and when it was first seen

    def beat_for_ever(self) -> None:
        """For a thread, so that a slow step or reward is not taken for death."""
        with suppress(dist.DistError):  # the store goes away when the job ends
            while True:
                self.ranks.store.add(f"beat {self.ranks.rank}", 1)
                time.sleep(_BEAT_SECONDS)

    def check_beats(self, stop: StopSignal) -> None:
        """torchrun does not tell one node that another has failed."""
        patience = _SILENT_SECONDS_WHEN_STOPPING if stop.received else _SILENT_SECONDS
        for rank in range(1, self.ranks.size):
            beat = self.ranks.store.add(f"beat {rank}", 0)
            if rank not in self._heard or self._heard[rank][0] != beat:
                self._heard[rank] = beat, time.monotonic()
            elif time.monotonic() - self._heard[rank][1] > patience:
                raise Outage(f"sampler {rank} has been silent for {patience:.0f} s: see its node's log.")

    def send(self, rank: int, message: object) -> None:
        content, store = pickle.dumps(message), self.ranks.store
        pieces = {uuid4().hex: content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES)}
        for key, piece in pieces.items():
            store.set(key, piece)  # type: ignore[arg-type]
        store.queue_push(f"to {rank}", " ".join(pieces))

    def received(self) -> Iterator[Any]:
        store, queue = self.ranks.store, f"to {self.ranks.rank}"
        while store.queue_len(queue):
            keys = store.queue_pop(queue).decode().split()
            content = b"".join(store.get(key) for key in keys)
            for key in keys:
                store.delete_key(key)
            yield pickle.loads(content)

    def broadcast(self, parts: list[Tensor], while_waiting: Callable[[], None] = lambda: None) -> list[Tensor]:
        """If `while_waiting` raises, the transfer is abandoned and no other can follow."""
        for part in parts:
            work = self._backend.broadcast([part], dist.BroadcastOptions())
            try:
                while not work.is_completed():
                    while_waiting()
                    time.sleep(_TRANSFER_POLL_SECONDS)
                work.wait()
            except RuntimeError as error:
                self._backend.abort()  # or NCCL's kernel would keep the GPU from the save
                raise Outage(f"the weights could not be transferred: {error}") from None
        return parts


class RemoteSamplers:
    def __init__(
        self, world: World, bridge: Bridge | None, policy: Policy, frozen: frozenset[str], stop: StopSignal
    ) -> None:
        """Only the trainer's first rank has the `bridge`."""
        self._world, self._bridge, self._stop = world, bridge, stop
        self._policy, self._frozen = policy, frozen
        self._skipped: frozenset[str] = frozenset()
        self._ranks = range(1, bridge.ranks.size if bridge else 1)
        self._turns = cycle(self._ranks)
        self._failure: Exception | None = None  # kept for `wait`

    def update(self, model: LanguageModel, version: int) -> None:
        self._tell_all(("weights", (version, self._skipped)))
        for _, parts in gather_weights(model, self._policy, self._skipped):  # the other ranks need this one to go on
            if self._bridge and not self._failure:
                try:
                    self._bridge.broadcast(parts, partial(self._bridge.check_beats, self._stop))
                except Outage as outage:
                    self._failure = outage
        self._skipped = self._frozen

    def start(self, assignments: Sequence[Assignment]) -> None:
        if self._bridge:
            for assignment in assignments:
                self._bridge.send(next(self._turns), ("play", assignment))

    def wait(self) -> list[Group]:
        groups: list[Group] = []
        if self._bridge and not self._failure:
            try:
                groups = self._next_groups(self._bridge)
            except (Outage, *PLAY_FAILURES) as failure:
                self._failure = failure
        self._stop.check(self._world, self._failure)
        return self._world.gather(groups)

    def pause(self) -> None:
        pass

    def close(self) -> None:
        self._tell_all(("stop", None))

    def _next_groups(self, bridge: Bridge) -> list[Group]:
        while not self._stop.received:
            if messages := list(bridge.received()):
                for message in messages:
                    if isinstance(message, PLAY_FAILURES):
                        raise message
                return messages
            bridge.check_beats(self._stop)
            time.sleep(_POLL_SECONDS)
        return []

    def _tell_all(self, message: object) -> None:
        if self._bridge:
            for rank in self._ranks:
                self._bridge.send(rank, message)


def serve(player: Player, bridge: Bridge) -> None:
    """A sampler rank's whole life. After a failed episode it still takes weights, until the trainer has saved."""
    Thread(target=bridge.beat_for_ever, daemon=True).start()
    try:
        _serve(player, bridge)
    except dist.DistNetworkError:
        raise Outage("the trainer has ended: see the first node's log.") from None


def _serve(player: Player, bridge: Bridge) -> None:
    failed = False
    while True:
        assignments = []
        for kind, content in bridge.received():
            if kind == "stop":
                return
            if kind == "play":
                assignments.append(content)
            else:
                _receive_weights(player, bridge, *content)
        if failed or not (assignments or player.busy):
            time.sleep(_POLL_SECONDS)
            continue
        try:
            for assignment in assignments:
                player.start(assignment)
            for group in player.step():
                bridge.send(0, group)
        except PLAY_FAILURES as error:
            bridge.send(0, error)
            failed = True


def _receive_weights(player: Player, bridge: Bridge, version: int, skipped: frozenset[str]) -> None:
    with player.sampler.updating(version) as model:
        policy = model.blueprint.policy
        sent = (choice for name, choice in policy.choices.items() if name not in skipped)
        load_weights(model, ((c.weight.name, bridge.broadcast(empty_parts(c, policy, model.blueprint))) for c in sent))
