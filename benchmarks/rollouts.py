"""Whole rollouts with drafts, beside the times that `vllm_peer` has left for this card.

Random weights say nothing about acceptance, so it is set. The real drafter runs, with random weights too. It shares the
policy's noise, so the two agree the more often, the higher the temperature.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.acceptance import Tally
from benchmarks.against_vllm import generate, peer_times
from benchmarks.models import FLAGSHIP, QWEN3, free_memory, full_sampler
from benchmarks.points import ACCEPTANCES, DRAFTER, PEER_FORMATS, ROLLOUTS, peer_name, rollout_seconds
from benchmarks.tables import Row
from nvfp4_rl.distributed.world import World
from nvfp4_rl.drafters.block import BlockDrafter
from nvfp4_rl.drafters.block_weights import DrafterWeights
from nvfp4_rl.drafters.lookup import Lookup
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.block_drafter import describe_drafter
from nvfp4_rl.families.registry import describe

_LIMITS = Limits(max_batch=max(ROLLOUTS), max_length=8704, cache_tokens=140_000)


def rollouts(world: World, sizes: Sequence[int] = ROLLOUTS) -> Iterator[Row]:
    """Seconds, the drafter's work included."""
    sampler = _drafting_sampler(world)
    temperatures = {acceptance: _temperature_for(acceptance, sampler) for acceptance in ACCEPTANCES}
    _warm_up(sampler, max(sizes))
    for responses in sizes:
        for acceptance, temperature in temperatures.items():
            sampler.draft_count = tally = Tally(_LIMITS.max_drafts)
            sampler.scheduler.cache.forget()
            seconds = rollout_seconds(partial(generate, sampler, temperature=temperature), responses)
            plain, drafting = _best_peer(responses), _best_peer(responses, acceptance)
            yield {
                "responses": responses,
                "acceptance, set": acceptance,
                "as it came out": tally.acceptance(),
                "tokens a pass": tally.tokens_per_pass(),
                "ours, s": seconds,
                "vLLM, s": plain or "not measured",
                "speed-up": plain / seconds if plain else "",
                "vLLM with drafts, s": drafting or "not measured",
                "speed-up over that": drafting / seconds if drafting else "",
            }


def useless_drafts(world: World) -> Iterator[Row]:
    """What `lookup` costs where it finds nothing: at temperature 1, random weights repeat no text."""
    seconds = []
    for drafter in (None, lambda _: Lookup(_LIMITS.cache_tokens, world.device)):
        sampler = full_sampler(world, FLAGSHIP, _LIMITS, drafter=drafter)
        for shortened in (16, 4):  # the first records the graphs
            took = rollout_seconds(partial(generate, sampler), min(ROLLOUTS), shortened)
        seconds.append(took)
        del sampler
        free_memory()
    yield {"none, s": seconds[0], "lookup, s": seconds[1], "ratio": seconds[1] / seconds[0]}


def _best_peer(responses: int, acceptance: float | None = None) -> float | None:
    times = (peer_times(peer_name(format, acceptance), "rollouts").get(str(responses)) for format in PEER_FORMATS)
    return min(filter(None, times), default=None)


def _warm_up(sampler: Sampler, responses: int) -> None:
    """Record the CUDA graphs, as a run's first rollouts do and as vLLM does when it starts."""
    for drafts in (0, 1, 2, 3, 5, 7):
        sampler.draft_count = Tally(_LIMITS.max_drafts, fixed=drafts)
        for batch in range(1, responses + 1):
            generate(sampler, [[token] for token in range(batch)], [2] * batch)
    rollout_seconds(partial(generate, sampler), responses, shortened=128)


def _drafting_sampler(world: World) -> Sampler:
    spec = describe_drafter(DRAFTER, describe(QWEN3))
    sampler = full_sampler(world, FLAGSHIP, _LIMITS, drafter=partial(BlockDrafter, spec))
    assert isinstance(sampler.drafter, BlockDrafter)
    sampler.drafter.load(DrafterWeights.random(spec, seed=0))
    # So the token alone chooses its experts, as with vLLM's dummy weights. Otherwise the responses to one prompt
    # choose similar ones, and a pass reads fewer.
    sampler.model.embedding.word_embeddings.weight.data.mul_(256)
    return sampler


def _temperature_for(acceptance: float, sampler: Sampler) -> float:
    """Bisect, on simulated logits of two random models with the policy's spread."""
    spec = sampler.model.blueprint.spec
    logits = torch.randn(2, 16384, 4096, device=sampler.device) * spec.init_std * spec.hidden_size**0.5
    noise = -torch.empty_like(logits[0]).exponential_().log()
    low, high = 0.1, 100.0
    for _ in range(16):
        middle = (low * high) ** 0.5
        policys, drafters = (logits + middle * noise).argmax(2)
        low, high = (middle, high) if (policys == drafters).float().mean() < acceptance else (low, middle)
    return middle
