"""Whole rollouts with drafts, beside the times that `vllm_peer` has left for this card.

Random weights say nothing about acceptance, so it is set. The real drafter runs, with random weights too. It shares the
policy's noise, so the two agree the more often, the higher the temperature.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.against_vllm import generate, peer_times
from benchmarks.models import FLAGSHIP, QWEN3, free_memory, full_sampler
from benchmarks.points import PEER_FORMATS, ROLLOUTS, rollout_seconds
from benchmarks.tables import Row
from nvfp4_rl.distributed.world import World
from nvfp4_rl.drafters.block import BlockDrafter
from nvfp4_rl.drafters.block_weights import DrafterWeights
from nvfp4_rl.drafters.lookup import Lookup
from nvfp4_rl.engine.draft_count import DraftCount
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.block_drafter import describe_drafter
from nvfp4_rl.families.registry import describe

_ACCEPTANCES = (0.72, 0.62)
_LIMITS = Limits(max_batch=max(ROLLOUTS), max_length=8704, cache_tokens=140_000)
_DRAFTER = {  # five layers and seven drafts, as the published DFlash for this model has, and the whole vocabulary
    "speculators_model_type": "dflash",
    "transformer_layer_config": {
        "num_hidden_layers": 5,
        "intermediate_size": 6144,
        **{key: QWEN3[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")},
    },
    "aux_hidden_state_layer_ids": [2, 13, 24, 35, 46],
    "mask_token_id": 0,
    "draft_vocab_size": QWEN3["vocab_size"],
}


class _Tally(DraftCount):
    """Also counts what its choices came to."""

    passes = accepted = checked = 0

    def observe(self, batch: int, count: int, accepted: list[int], seconds: float | None) -> None:
        super().observe(batch, count, accepted, seconds)
        self.passes += len(accepted)
        self.accepted += sum(accepted)
        self.checked += sum(min(each + 1, count) for each in accepted)


def rollouts(world: World, sizes: Sequence[int] = ROLLOUTS) -> Iterator[Row]:
    """Seconds, the drafter's work included. A shorter rollout has recorded most CUDA graphs before."""
    sampler = _drafting_sampler(world)
    temperatures = {acceptance: _temperature_for(acceptance, sampler) for acceptance in _ACCEPTANCES}
    for responses in sizes:
        rollout_seconds(partial(generate, sampler, temperature=max(temperatures.values())), responses, shortened=8)
        peers = {format: peer_times(format, "rollouts").get(str(responses)) for format in PEER_FORMATS}
        best = min(((seconds, format) for format, seconds in peers.items() if seconds), default=None)
        for acceptance, temperature in temperatures.items():
            sampler.draft_count = tally = _Tally(_LIMITS.max_drafts)
            sampler.scheduler.cache.forget()
            seconds = rollout_seconds(partial(generate, sampler, temperature=temperature), responses)
            yield {
                "responses": responses,
                "acceptance, set": acceptance,
                "as it came out": tally.accepted / tally.checked,
                "tokens a pass": 1 + tally.accepted / tally.passes,
                "ours, s": seconds,
                **({f"vLLM {best[1]}, s": best[0], "speed-up": best[0] / seconds} if best else {}),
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


def _drafting_sampler(world: World) -> Sampler:
    spec = describe_drafter(_DRAFTER, describe(QWEN3))
    sampler = full_sampler(world, FLAGSHIP, _LIMITS, drafter=partial(BlockDrafter, spec))
    assert isinstance(sampler.drafter, BlockDrafter)
    sampler.drafter.load(DrafterWeights.random(spec, seed=0))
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
