"""Between the trainer's first rank and samplers on other ranks: messages through the job's store, and broadcasts.

Whoever reaches the store can write to it, and an assignment names code to run. So messages are signed, with a key that
never passes through the store.

The broadcasts reach ranks outside torch's default group, so their back end is built directly. PyTorch does not promise
those constructors, and only this module calls them. `tests/test_private_apis.py` notices when they change.
"""

import hmac
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.distributed.codec import decode, encode
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import Rendezvous
from nvfp4_rl.errors import Outage

_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MiB
_TRANSFER_POLL_SECONDS = 0.0001
_LEAVING_POLL_SECONDS = 0.01
_KEY_BYTES = 32
_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 45.0
_SILENT_SECONDS_WHEN_STOPPING = 5.0  # after SIGTERM, Slurm may leave the trainer only 30 seconds to save


class Bridge:
    """Rank 0 is the trainer's first rank, and the others are samplers."""

    def __init__(self, ranks: Rendezvous, device: torch.device) -> None:
        self.ranks = ranks
        self._backend = _backend(ranks.part("weights", ranks.rank, ranks.size), device)
        self._heard: dict[int, tuple[int, float]] = {}  # each sampler's last beat, and when it was first seen
        key = torch.tensor(list(secrets.token_bytes(_KEY_BYTES)), dtype=torch.uint8, device=device)
        self._backend.broadcast([key], dist.BroadcastOptions()).wait()
        self._key = bytes(key.tolist())

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Tell the trainer that this sampler lives, and then that it has left. A slow step does not pass for death."""
        is_leaving = Event()

        def beat() -> None:
            with suppress(dist.DistError):  # the store goes away if the trainer dies
                while not is_leaving.wait(_BEAT_SECONDS):
                    self.ranks.store.add(f"beat {self.ranks.rank}", 1)
                self.ranks.store.add("left", 1)

        thread = Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_leaving.set()
            thread.join()  # Python aborts if it exits while a thread is inside the store

    def wait_until_all_have_left(self, stop: StopSignal) -> None:
        """The store may live in this process, and a sampler that loses it takes the job to have failed."""
        start = time.monotonic()
        while self.ranks.store.add("left", 0) < self.ranks.size - 1 and time.monotonic() - start < _patience(stop):
            time.sleep(_LEAVING_POLL_SECONDS)

    def check_beats(self, stop: StopSignal) -> None:
        """torchrun does not tell one node that another has failed."""
        patience = _patience(stop)
        for rank in range(1, self.ranks.size):
            beat = self.ranks.store.add(f"beat {rank}", 0)
            if rank not in self._heard or self._heard[rank][0] != beat:
                self._heard[rank] = beat, time.monotonic()
            elif time.monotonic() - self._heard[rank][1] > patience:
                raise Outage(f"sampler {rank} has been silent for {patience:.0f} s: see its node's log.")

    def send(self, rank: int, message: object) -> None:
        content = encode(message)
        store = self.ranks.store
        pieces = {uuid4().hex: content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES)}
        for key, piece in pieces.items():
            store.set(key, piece)  # type: ignore[arg-type]
        store.queue_push(f"to {rank}", " ".join([self._signature(rank, content), *pieces]))

    def received(self) -> Iterator[Any]:
        store = self.ranks.store
        queue = f"to {self.ranks.rank}"
        while store.queue_len(queue):
            signature, *keys = store.queue_pop(queue).decode().split(" ")
            content = b"".join(store.get(key) for key in keys)
            for key in keys:
                store.delete_key(key)
            if not hmac.compare_digest(signature.encode(), self._signature(self.ranks.rank, content).encode()):
                raise Outage("the job's store holds a message that none of its ranks has sent.")
            yield decode(content)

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

    def _signature(self, recipient: int, content: bytes) -> str:
        return hmac.digest(self._key + recipient.to_bytes(4), content, "sha256").hex()


def _patience(stop: StopSignal) -> float:
    return _SILENT_SECONDS_WHEN_STOPPING if stop.received else _SILENT_SECONDS


def _backend(ranks: Rendezvous, device: torch.device) -> Any:
    backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
    if device.type != "cuda":
        return backend(ranks.store, ranks.rank, ranks.size, ranks.timeout)
    options = backend.Options()
    options._timeout = ranks.timeout
    # Without a device, PyTorch's newer class takes the one that has the rank's number on the bridge.
    own_device = [device] if backend is getattr(dist, "ProcessGroupNCCL2", None) else []
    return backend(ranks.store, ranks.rank, ranks.size, options, *own_device)
