"""One rank of `test_lockstep.py`: sample alone and with shared experts, and fail if anything differs."""

import json
import sys
from contextlib import closing
from datetime import timedelta
from functools import partial

import torch

from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.model.projection import PackedProjection
from tests.engine.drafting import drafting_in_turn, lookup, mtp
from tests.models import DEEPSEEK, QWEN3, adapted_model, random_model, random_tokens, sampler_for

MODELS = [partial(adapted_model, config=QWEN3), partial(random_model, config=DEEPSEEK | {"num_hidden_layers": 2})]


def loads(rank):
    """First one rank decodes while another prefills and is preempted. Then only one has anything to do."""
    torch.manual_seed(rank)
    if rank % 2:
        return [[Request(random_tokens(3), [1], 4, SamplingParams(top_k=5, records_sets=True))], []]
    return [
        [Request(random_tokens(60), [1, 2, 3], 8), Request(random_tokens(1), [4, 5], 3)],
        [Request(random_tokens(5), [6], 3)],
    ]


def sampled(sampler, rank):
    completions = [each for load in loads(rank) for group in sampler.generate(load) for each in group]
    return [(each.tokens, each.logprobs, each.kept, [route.tolist() for route in each.routes]) for each in completions]


def experts_held(sampler):
    projections = [module for weight, module in sampler.model.named_weights() if weight.is_routed]
    return sum((each.packed if isinstance(each, PackedProjection) else each).shape[0] for each in projections)


if __name__ == "__main__":
    layout, ep_size, device = json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    with start_world(Rendezvous.of_job(timedelta(minutes=7)), Parallel(**layout), device) as world:
        for build, drafter in zip(MODELS, (lookup, mtp), strict=True):
            sampler_of = partial(sampler_for, world, build(world), cache_tokens=320, step_tokens=40, record_routes=True)
            alone = sampler_of()
            with closing(sampler_of(ep_size=ep_size)) as together:
                assert experts_held(together) * ep_size == experts_held(alone)
                expected = sampled(alone, world.rank)
                assert sampled(together, world.rank) == expected
                assert bool(together._executor._graphs) == (device == "cuda")
            with closing(sampler_of(ep_size=ep_size, drafter=drafter)) as drafting:
                drafting_in_turn(drafting, [2 + world.rank, 0, 1])
                assert sampled(drafting, world.rank) == expected
        group = world.sampler_groups(ep_size).ep._get_backend(world.device)
        assert group.options._timeout == timedelta(minutes=7)
        print("All the same")
