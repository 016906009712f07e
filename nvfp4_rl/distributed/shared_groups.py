"""Megatron-Core 0.21 makes about twenty process groups on each rank, and most have the same members as another.

Each group that is used costs a set of NCCL's buffers, and in PyTorch 2.16 so does each that is not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from megatron.core import parallel_state


@contextmanager
def applied() -> Iterator[None]:
    """Inside, Megatron gets one group for each set of ranks."""
    create = parallel_state.create_group
    groups = {tuple(range(dist.get_world_size())): dist.group.WORLD}

    def shared(ranks: list[int], **options: Any) -> Any:
        # Stages send and receive at different moments, so their transfers must not queue behind a collective.
        if options["group_desc"] == "PIPELINE_MODEL_PARALLEL_GROUP" and len(ranks) > 1:
            return create(ranks, **options)
        members = tuple(sorted(ranks))  # as PyTorch orders them
        if members not in groups:
            groups[members] = create(ranks, **options)
        return groups[members]

    with patch.object(parallel_state, "create_group", shared):
        yield
