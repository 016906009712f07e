"""An allowance for the buffers that NCCL keeps on each GPU, from the job's layout.

The sizes follow NCCL 2.28's source and public reports on H100 with NVLink. The self-check prints what a cluster takes.
"""

import os
from dataclasses import dataclass

from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.recipe import Recipe

_GROUP_BYTES = 0.75 * GIB  # for a communicator's collectives: reports give 0.5 to 0.7, and 0.25 for NVLink's switch
_CHANNEL_BYTES = 12 << 20  # to send to one peer in the node and to receive from it. Remote peers share their buffers
_NVLINK_CHANNELS = 32  # for each peer, all connected by the first transfer, whatever its size
_NETWORK_CHANNELS = 2  # a group that spans nodes has no more for its local peers either
_CHANNEL_LIMIT = "NCCL_MAX_P2P_NCHANNELS"


@dataclass(frozen=True)
class Group:
    """One that the first rank belongs to."""

    ranks: tuple[int, ...]
    peers: tuple[int, ...] = ()  # to which it sends directly, as in an all-to-all


def nccl_bytes(recipe: Recipe, expert_ranks: int) -> float:
    """Return those of the rank that needs most."""
    if recipe.launch.world_size == 1:
        return 0
    sampler_ep = recipe.rollout.expert_parallel
    pipeline, context = recipe.parallel.pipeline, recipe.parallel.context
    if recipe.sampler_ranks:
        bridge = Group(tuple(range(recipe.sampler_ranks + 1)))
        trainer = groups_of(recipe.trainer_ranks, expert_ranks, pipeline, context=context)
        roles = [[*trainer, bridge], [*groups_of(sampler_ep, sampler_ep), bridge]]
    else:
        roles = [groups_of(recipe.trainer_ranks, expert_ranks, pipeline, sampler_ep, context)]
    return max(sum(_group_bytes(group, recipe) for group in groups) for groups in roles)


def groups_of(size: int, experts: int, pipeline: int = 1, sampler_ep: int = 1, context: int = 1) -> list[Group]:
    """Return the groups that `start_world` and `World.sampler_groups` make."""
    stage = size // pipeline
    stages = tuple(range(0, size, stage))
    exchanging = {tuple(range(count)) for count in (size, experts)}
    reducing = {
        (0,),
        tuple(range(stage)),
        tuple(range(0, stage, experts)),
        stages,
        tuple(sorted({stages[0], stages[-1]})),  # those with an embedding
        tuple(first + rank for first in stages for rank in range(experts)),
    }
    groups = [Group(ranks, ranks[1:]) for ranks in exchanging] + [Group(ranks) for ranks in reducing - exchanging]
    if pipeline > 1:
        groups.append(Group(stages, stages[1:3]))  # a stage has at most two neighbours
    if sampler_ep not in (1, experts, size):
        groups.append(Group(tuple(range(sampler_ep)), tuple(range(1, sampler_ep))))
    if context not in (1, experts, size, sampler_ep):
        groups.append(Group(tuple(range(context))))
    return groups


def _group_bytes(group: Group, recipe: Recipe) -> float:
    node = range(recipe.launch.processes)
    channels = _channels_in_a_node(recipe) if group.ranks[-1] in node else _NETWORK_CHANNELS
    return _GROUP_BYTES + sum(peer in node for peer in group.peers) * channels * _CHANNEL_BYTES


def _channels_in_a_node(recipe: Recipe) -> int:
    limit = (os.environ | recipe.launch.env).get(_CHANNEL_LIMIT, "")
    if not limit.isdecimal():  # NCCL ignores it too
        return _NVLINK_CHANNELS
    return min(1 << max(int(limit) - 1, 0).bit_length(), _NVLINK_CHANNELS)  # it rounds up to a power of two
