"""Starting torch.distributed and Megatron's process groups, on GPUs or on CPUs."""

import gc
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from nvfp4_rl.config.launch import Launch
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed import shared_groups
from nvfp4_rl.distributed.codec import decode, encode
from nvfp4_rl.distributed.resharding import all_gather
from nvfp4_rl.errors import SettingError
from nvfp4_rl.patches import cpu_device, cpu_tensor_methods, loopback, object_collectives

_TIMEOUT = Launch().timeout


@dataclass(frozen=True)
class World:
    device: torch.device
    pg_collection: Any  # Megatron's process groups, for the trainer
    alone: Any  # the same with this rank as the only member
    timeout: timedelta
    context: Any  # the neighbours that share each micro-batch. To Megatron they are data-parallel
    context_bytes: int = 0  # of the card, outside PyTorch's allocator, before there was any group

    @property
    def rank(self) -> int:
        return dist.get_rank()

    @property
    def size(self) -> int:
        return dist.get_world_size()

    def sampler_groups(self, size: int) -> Any:
        """Return a sampler's groups, in which `size` neighbours share the experts. Every rank must call this."""
        if size == 1:
            return self.alone
        if self.size % size:
            raise SettingError("rollout.expert_parallel", f"must divide this command's {self.size} ranks.")
        return _sampler_groups(self.alone.tp, _neighbours(size, [self.pg_collection.ep, self.context], self.timeout))

    def gather[T](self, items: list[T]) -> list[T]:
        """Return every rank's items on every rank, in the order of the ranks."""
        if self.size == 1:
            return items
        return [item for part in self._all_gather(encode(items)) for item in decode(part)]

    def exchange[T](self, addressed: Iterable[tuple[int, T]]) -> list[T]:
        """Send each item to its rank alone, and return those for this one, its own first. Every rank must call this."""
        by_rank: list[list[T]] = [[] for _ in range(self.size)]
        for rank, item in addressed:
            by_rank[rank].append(item)
        own = by_rank[self.rank]
        if self.size == 1:
            return own
        by_rank[self.rank] = []
        return own + [item for part in self._all_to_all(list(map(encode, by_rank))) for item in decode(part)]

    def on_first_rank[T](self, owners: Sequence[int | None], make: Callable[[int], T]) -> list[T]:
        """Call `make` with each place in `owners`, on that rank. Only rank 0 gets the results, in order.

        What has no owner is on every rank, and rank 0 makes it.
        """
        made = [(place, make(place)) for place, owner in enumerate(owners) if (owner or 0) == self.rank]
        if any(owners):
            made = self.exchange((0, pair) for pair in made)
        return [result for _, result in sorted(made, key=lambda pair: pair[0])]

    def _all_gather(self, own: bytes) -> list[bytes]:
        sizes = all_gather(torch.tensor([len(own)], device=self.device), dist.group.WORLD).tolist()
        rows = all_gather(self._on_device(own.ljust(max(sizes)))[None], dist.group.WORLD).cpu().numpy()
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def _all_to_all(self, parts: list[bytes]) -> list[bytes]:
        sizes = [len(part) for part in parts]
        announced = torch.empty(self.size, dtype=torch.int64, device=self.device)
        dist.all_to_all_single(announced, torch.tensor(sizes, device=self.device))
        arriving = announced.tolist()
        sent = self._on_device(b"".join(parts))
        received = sent.new_empty(sum(arriving))
        dist.all_to_all_single(received, sent, arriving, sizes)
        return [part.numpy().tobytes() for part in received.cpu().split(arriving)]

    def _on_device(self, content: bytes) -> torch.Tensor:
        """NCCL takes nothing else."""
        return torch.frombuffer(bytearray(content), dtype=torch.uint8).to(self.device)


@dataclass(frozen=True)
class Rendezvous:
    """Where some ranks meet."""

    store: dist.Store
    rank: int
    size: int
    timeout: timedelta = _TIMEOUT  # of any wait for another rank
    is_local: bool = True  # whether the whole job is on this machine

    @classmethod
    def alone(cls) -> "Rendezvous":
        return cls(dist.HashStore(), 0, 1)

    @classmethod
    def of_job(cls, timeout: timedelta = _TIMEOUT) -> "Rendezvous":
        """All ranks that torchrun started, or this process alone without it."""
        if "RANK" not in os.environ:
            return cls.alone()
        variables = os.environ
        meets_on_loopback = variables.get("MASTER_ADDR") in (loopback.ADDRESS, "localhost")
        on_this_node = variables.get("LOCAL_WORLD_SIZE")
        is_local = on_this_node == variables.get("WORLD_SIZE") if on_this_node else meets_on_loopback
        hosts = variables["RANK"] == "0" and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        server = (
            loopback.serve_store(int(variables["MASTER_PORT"])) if hosts and is_local and meets_on_loopback else None
        )
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        del server  # the store shares it from here on
        return cls(store, rank, size, timeout, is_local)

    def part(self, name: str, rank: int, size: int) -> "Rendezvous":
        return replace(self, store=dist.PrefixStore(name, self.store), rank=rank, size=size)


@contextmanager
def start_world(ranks: Rendezvous, layout: Parallel, device_type: str, backend: str | None = None) -> Iterator[World]:
    _quieten_libraries()
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        cpu_device.apply()
        cpu_tensor_methods.apply()
    object_collectives.apply()
    if ranks.is_local:
        loopback.apply()
    context_bytes = bytes_outside_tensors(device)
    backend = backend or ("nccl" if device_type == "cuda" else "gloo")
    dist.init_process_group(backend, store=ranks.store, rank=ranks.rank, world_size=ranks.size, timeout=ranks.timeout)
    with shared_groups.applied():
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=layout.expert,
            pipeline_model_parallel_size=layout.pipeline,
            distributed_timeout_minutes=ranks.timeout // timedelta(minutes=1),
            create_gloo_process_groups=False,  # nothing uses them, and they fail where a host's name means 127.0.1.1
        )
    pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    own = pg_collection.tp  # tensor parallelism is always 1
    context = _neighbours(layout.context, [own, pg_collection.ep], ranks.timeout)
    # The libraries have half a million objects. A GPU would stand idle each time the collector walks them.
    gc.collect()
    gc.freeze()
    try:
        yield World(device, pg_collection, _sampler_groups(own, experts=own), ranks.timeout, context, context_bytes)
    finally:
        gc.unfreeze()
    # Not after an error: tearing down would wait for ranks that are stuck in a collective.
    if ranks.size > 1:
        dist.barrier()  # the first rank or its node hosts the store, through which others may still be making a group
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def bytes_outside_tensors(device: torch.device) -> int:
    """Return what the card has handed out, to any process, beside what PyTorch's allocator holds in this one."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)


def _quieten_libraries() -> None:
    """Only in a job's own process: a program that borrows our layers keeps its logging."""
    for logger in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    # These concern the way in which Megatron calls PyTorch.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.distributed\.checkpoint")
    warnings.filterwarnings("ignore", message=r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is dep")
    warnings.filterwarnings("ignore", message="TypedStorage is deprecated")
    warnings.filterwarnings("ignore", message=r"barrier\(\): using the device under current context")


def _neighbours(size: int, others: Sequence[Any], timeout: timedelta) -> Any:
    """Return a group of `size` neighbouring ranks. One of the `others` serves if it can: each costs NCCL's buffers."""
    fitting = [group for group in (*others, dist.group.WORLD) if dist.get_world_size(group) == size]
    return fitting[0] if fitting else dist.new_subgroups(size, timeout=timeout)[0]


def _sampler_groups(own: Any, experts: Any) -> Any:
    return ProcessGroupCollection(tp=own, cp=own, pp=own, ep=experts, expt_dp=own, embd=None)
