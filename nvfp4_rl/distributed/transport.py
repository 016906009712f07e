"""Between the trainer's first rank and samplers on other ranks: messages through the job's store, and broadcasts.

The broadcasts reach ranks outside torch's default group, so their back end is built directly. PyTorch does not promise
those constructors, and only this module calls them. `tests/test_private_apis.py` notices when they change.
"""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import Rendezvous
from nvfp4_rl.errors import Outage

_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MiB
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
        content = pickle.dumps(message)
        store = self.ranks.store
        pieces = {uuid4().hex: content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES)}
        for key, piece in pieces.items():
            store.set(key, piece)  # type: ignore[arg-type]
        store.queue_push(f"to {rank}", " ".join(pieces))

    def received(self) -> Iterator[Any]:
        store = self.ranks.store
        queue = f"to {self.ranks.rank}"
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
