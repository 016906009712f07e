import pytest

from tests import forked

LATE_TO_THEIR_GROUP = """
import time
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world

with start_world(Rendezvous.of_job(), Parallel(), "cpu") as world:
    if world.rank >= 2:
        time.sleep(3)
    world.sampler_groups(2)
print("Left together")
"""


def test_the_rank_that_hosts_the_store_stays_until_the_others_have_no_use_for_it():
    assert "Left together" in forked.python("-c", LATE_TO_THEIR_GROUP, ranks=4).stdout


LISTENING = """
import os
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from tests.processes import listening_addresses

os.environ.update(GLOO_SOCKET_IFNAME="the-sites-own", NCCL_SOCKET_IFNAME="the-sites-own")
with start_world(Rendezvous.of_job().part("all", int(os.getenv("RANK", 0)), RANKS), Parallel(), "cpu"):
    assert listening_addresses(os.getpid()) == {"127.0.0.1"}
    assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"
"""
A_FUNCTION_IN_A_PICKLE = """
import pickle
import pytest
import torch.distributed as dist
from torch.distributed.checkpoint.api import _wrap_exception
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world

with start_world(Rendezvous.of_job(), Parallel(), "cpu"):
    arrived = [None, None]
    try:
        raise OSError(28, "a failed save must still be told")
    except OSError as error:
        dist.all_gather_object(arrived, _wrap_exception(error))
    assert arrived[1][0].errno == 28
    with pytest.raises(pickle.UnpicklingError, match="builtins.print"):
        dist.all_gather_object(arrived, print)
"""
GROUPS = """
import sys
import torch.distributed as dist
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.jobs.nccl_memory import groups_of
from nvfp4_rl.jobs.rehearse.collectives import BACKEND

size, experts, pipeline, sampler_ep = map(int, sys.argv[1:])
layout = Parallel(expert=experts, pipeline=pipeline)
with start_world(Rendezvous(dist.HashStore(), 0, size), layout, "cpu", BACKEND) as world:
    world.sampler_groups(sampler_ep)
    made = sorted(tuple(ranks) for ranks in dist.distributed_c10d._world.pg_group_ranks.values() if 0 in ranks)
    assert made == sorted(group.ranks for group in groups_of(size, experts, pipeline, sampler_ep)), made
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_on_one_machine_listens_only_on_loopback(ranks):
    forked.python("-c", LISTENING.replace("RANKS", str(ranks)), ranks=ranks)


def test_the_libraries_own_collectives_of_objects_name_no_function():
    forked.python("-c", A_FUNCTION_IN_A_PICKLE, ranks=2)


@pytest.mark.parametrize("layout", ["16 8 1 1", "16 8 1 4", "8 8 1 8", "16 4 2 16", "128 16 8 8", "4 1 4 1"])
def test_plan_counts_exactly_the_groups_that_a_rank_makes(layout):
    forked.python("-c", GROUPS, *layout.split())


COLLECTING = """
import gc
import weakref
import torch
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world

def is_walked(module):
    return any(each is module for each in gc.get_objects())

def garbage():
    layer = torch.nn.Identity()
    layer.cycle = [layer]
    return weakref.ref(layer)

gc.unfreeze()
gc.disable()
earlier = garbage()
with start_world(Rendezvous.alone(), Parallel(), "cpu"):
    later = garbage()
    gc.collect()
    assert (earlier(), later(), is_walked(torch)) == (None, None, False)
assert is_walked(torch)
"""


def test_the_collector_passes_over_the_libraries_and_still_frees_garbage():
    forked.python("-c", COLLECTING)
