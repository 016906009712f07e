from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.distributed import resharding


class Threads:
    """The collectives of ranks that are threads. `test_lockstep.py` has real ones, in a few layouts."""

    def __init__(self, ranks):
        self.sent = [None] * ranks
        self.barrier = Barrier(ranks, timeout=60)

    def all_to_all_single(self, received, sent, arriving, leaving, group):
        self.sent[group.rank()] = sent.split(leaving)
        self.barrier.wait()
        parts = [each[group.rank()] for each in self.sent]
        assert list(map(len, parts)) == arriving
        received.copy_(torch.cat(parts))

    def all_gather_into_tensor(self, whole, own, group):
        sizes = [len(own)] * group.size()
        self.all_to_all_single(whole, torch.cat([own] * group.size()), sizes, sizes, group)


@given(st.data(), st.integers(1, 4), st.sampled_from([1, 2, 3, 4, 6]))
def test_each_rank_gets_just_the_run_that_it_wants(data, ranks, runs):
    wanted = data.draw(st.lists(st.none() | st.integers(0, runs - 1), min_size=ranks, max_size=ranks))
    whole = torch.arange(48).view(24, 2)

    def on_rank(rank):
        group = SimpleNamespace(size=lambda: ranks, rank=lambda: rank)
        return resharding.reshard(whole.chunk(ranks)[rank], group, wanted, runs).tolist()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(ranks) as threads:
        patch.setattr(resharding, "dist", Threads(ranks))
        results = list(threads.map(on_rank, range(ranks)))
    assert results == [[] if run is None else whole.chunk(runs)[run].tolist() for run in wanted]
