from tests import forked

LATE_TO_THEIR_TEAM = """
import time
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world

with start_world(Rendezvous.of_job(), Parallel(), "cpu") as world:
    if world.rank >= 2:
        time.sleep(3)
    world.team(2)
print("Left together")
"""


def test_the_rank_that_hosts_the_store_stays_until_the_others_have_no_use_for_it():
    assert "Left together" in forked.python("-c", LATE_TO_THEIR_TEAM, ranks=4).stdout
