"""Starting torch.distributed and Megatron's process groups, on GPUs or on CPUs."""

import logging
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from nvfp4_rl.config.launch import Launch
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.errors import SettingError
from nvfp4_rl.patches import cpu_device, cpu_tensor_methods

_TIMEOUT = Launch().timeout


@dataclass(frozen=True)
class World:
    device: torch.device
    pg_collection: Any  # Megatron's process groups, for the trainer
    alone: Any  # the same with this rank as the only member
    timeout: timedelta

    @property
    def rank(self) -> int:
        return dist.get_rank()

    @property
    def size(self) -> int:
        return dist.get_world_size()

    def team(self, size: int) -> Any:
        """Return a sampler's groups, in which `size` neighbours share the experts. Every rank must call this."""
        if size == 1:
            return self.alone
        if self.size % size:
            raise SettingError("rollout.expert_parallel", f"must divide this command's {self.size} ranks.")
        experts = self.pg_collection.ep  # each further group costs NCCL's buffers
        if experts.size() != size:
            experts, _ = dist.new_subgroups(size, timeout=self.timeout)
        return _sampler_groups(self.alone.tp, experts)

    def gather[T](self, items: list[T]) -> list[T]:
        """Return every rank's items on every rank, in the order of the ranks."""
        if self.size == 1:
            return items
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, items)
        return [item for part in gathered for item in part]

    def exchange[T](self, addressed: Iterable[tuple[int, T]]) -> list[T]:
        """Send each item to its rank alone, and return those for this one, its own first. Every rank must call this."""
        by_rank: list[list[T]] = [[] for _ in range(self.size)]
        for rank, item in addressed:
            by_rank[rank].append(item)
        own = by_rank[self.rank]
        if self.size == 1:
            return own
        by_rank[self.rank] = []
        return own + [
            item for part in self._all_to_all(list(map(pickle.dumps, by_rank))) for item in pickle.loads(part)
        ]

    def _all_to_all(self, parts: list[bytes]) -> list[bytes]:
        """Through the device, as torch's own collectives of objects go: NCCL takes nothing else."""
        sizes = [len(part) for part in parts]
        announced = torch.empty(self.size, dtype=torch.int64, device=self.device)
        dist.all_to_all_single(announced, torch.tensor(sizes, device=self.device))
        arriving = announced.tolist()
        sent = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8).to(self.device)
        received = sent.new_empty(sum(arriving))
        dist.all_to_all_single(received, sent, arriving, sizes)
        return [part.numpy().tobytes() for part in received.cpu().split(arriving)]


@dataclass(frozen=True)
class Rendezvous:
    """Where some ranks meet."""

    store: dist.Store
    rank: int
    size: int
    timeout: timedelta = _TIMEOUT  # of any wait for another rank

    @classmethod
    def alone(cls) -> "Rendezvous":
        return cls(dist.HashStore(), 0, 1)

    @classmethod
    def of_job(cls, timeout: timedelta = _TIMEOUT) -> "Rendezvous":
        """All ranks that torchrun started, or this process alone without it."""
        if "RANK" not in os.environ:
            return cls.alone()
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        return cls(store, rank, size, timeout)

    def part(self, name: str, rank: int, size: int) -> "Rendezvous":
        return Rendezvous(dist.PrefixStore(name, self.store), rank, size, self.timeout)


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
    backend = backend or ("nccl" if device_type == "cuda" else "gloo")
    dist.init_process_group(backend, store=ranks.store, rank=ranks.rank, world_size=ranks.size, timeout=ranks.timeout)
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=layout.expert,
        pipeline_model_parallel_size=layout.pipeline,
        distributed_timeout_minutes=ranks.timeout // timedelta(minutes=1),
        create_gloo_process_groups=False,  # nothing uses them, and they fail where a host's name means 127.0.1.1
    )
    pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    own = pg_collection.tp  # tensor parallelism is always 1
    yield World(device, pg_collection, _sampler_groups(own, experts=own), ranks.timeout)
    # Not after an error: tearing down would wait for ranks that are stuck in a collective.
    if ranks.size > 1:
        dist.barrier()  # the first rank or its node hosts the store, through which others may still be making a group
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def _quieten_libraries() -> None:
    """Only in a job's own process: a program that borrows our layers keeps its logging."""
    for logger in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    # These concern the way in which Megatron calls PyTorch.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.distributed\.checkpoint")
    warnings.filterwarnings("ignore", message="TypedStorage is deprecated")
    warnings.filterwarnings("ignore", message=r"barrier\(\): using the device under current context")


def _sampler_groups(own: Any, experts: Any) -> Any:
    return ProcessGroupCollection(tp=own, cp=own, pp=own, ep=experts, expt_dp=own, embd=None)
