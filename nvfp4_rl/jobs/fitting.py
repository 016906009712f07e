"""Settings that make a job fit its GPUs."""

from collections.abc import Iterator
from math import gcd
from typing import Any

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.memory import estimate_memory
from nvfp4_rl.jobs.planning import cache_tokens, expert_ranks, full_sequences, sampler_limits, sequences_at_once
from nvfp4_rl.precision.plan import can_cache_in_fp8

Settings = dict[str, Any]  # by dotted key

_LONG_TOKENS = 1 << 15  # from here on, attention takes far longer than moving a layer's input or its keys
_OFFLOAD_THREADS = "8"  # torchrun would leave the host's Adam one for each rank


def settings_that_fit(recipe: Recipe, spec: ModelSpec, card: float) -> Settings | None:
    """Return the cheapest that bring the peak to `card` bytes or under, or None if none on these GPUs do.

    They leave what the job learns as it is.
    """

    def fits(remedies: list[Settings]) -> bool:
        return estimate_memory(recipe.replaced(_merged(remedies)), spec).peak <= card

    taken: list[Settings] = []
    remedies = _remedies(recipe, spec)
    while not fits(taken):
        if (remedy := next(remedies, None)) is None:
            return None
        taken.append(remedy)
    for remedy in taken[::-1]:  # a costly one may have made a cheaper one needless
        if fits(others := [other for other in taken if other is not remedy]):
            taken = others
    return {
        key: value for key, value in _merged(taken).items() if key.startswith("launch.") or value != recipe.value(key)
    }


def with_an_fp8_cache(recipe: Recipe, spec: ModelSpec) -> Settings | None:
    """Return settings that let a sampler decode more long sequences in the same memory. These do change the policy."""
    if recipe.longest_sequence < _LONG_TOKENS or not can_cache_in_fp8(spec) or recipe.trainer.spec != "nvfp4_rl":
        return None

    keys = ["rollout.precision.cache"] if recipe.rollout.precision else []
    keys += ["precision.cache"] if recipe.rollout.exact or not keys else []

    def settings(tokens: int) -> Settings:
        return dict.fromkeys(keys, "fp8") | {"rollout.cache_tokens": tokens}

    def sampler_bytes(changes: Settings) -> float:
        return sum(estimate_memory(recipe.replaced(changes), spec).sampler.values())

    tokens = cache_tokens(recipe)
    now, once, twice = map(sampler_bytes, ({}, settings(tokens), settings(2 * tokens)))
    if once == now:
        return None
    larger = settings(int(tokens * (1 + (now - once) / (twice - once))) // PAGE * PAGE)
    gains = min(full_sequences(recipe.replaced(larger), spec), sequences_at_once(recipe)) > full_sequences(recipe, spec)
    return larger if gains else None


def as_arguments(settings: Settings) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def _remedies(recipe: Recipe, spec: ModelSpec) -> Iterator[Settings]:
    """From the least loss of speed to the most."""
    if not (recipe.rollout.release_memory or recipe.sampler_ranks or recipe.rollout.keep_cache):
        yield {"rollout.release_memory": True}
    if recipe.trainer.micro_batch_tokens > recipe.longest_sequence:
        yield {"trainer.micro_batch_tokens": recipe.longest_sequence}
    in_a_node = expert_ranks(recipe.replaced({"parallel.expert": "auto"}), spec)
    if in_a_node > expert_ranks(recipe, spec):
        yield {"parallel.expert": in_a_node}
    if not recipe.trainer.recompute:
        yield {"trainer.recompute": True}
    if recipe.longest_sequence >= _LONG_TOKENS:
        yield from _for_long_sequences(recipe, spec)
    everywhere = gcd(spec.ffn.experts, recipe.trainer_ranks // recipe.parallel.pipeline)
    if everywhere > max(in_a_node, expert_ranks(recipe, spec)):
        yield {"parallel.expert": everywhere}
    for size in _larger_sampler_groups(recipe, spec):
        yield {"rollout.expert_parallel": size}
    stages = {} if recipe.only_has_stages else {"optimizer.offload": recipe.optimizer}
    stages |= {f"{key}.optimizer.offload": stage.optimizer for key, stage in recipe.stages.items()}
    offload: Settings = {key: True for key, optimizer in stages.items() if not optimizer.offload}
    if offload and "OMP_NUM_THREADS" not in recipe.launch.env:
        offload["launch.env.OMP_NUM_THREADS"] = _OFFLOAD_THREADS
    if offload:
        yield offload
    limits = sampler_limits(recipe)
    if sequences := limits.cache_sizes(spec.states, has_drafter=False).sequences:
        yield {"rollout.cache_sequences": max(sequences * 5 // 8, 1)}  # fewer snapshots, and as many sequences
    tokens = limits.cache_tokens
    while tokens > recipe.longest_sampled_sequence:
        tokens = max(tokens * 3 // 4, recipe.longest_sampled_sequence)
        yield {"rollout.cache_tokens": tokens}


def _for_long_sequences(recipe: Recipe, spec: ModelSpec) -> Iterator[Settings]:
    if recipe.trainer.spec != "nvfp4_rl":
        return
    if not recipe.trainer.offload_activations:
        yield {"trainer.recompute": True, "trainer.offload_activations": True}
    most = gcd(recipe.launch.processes, recipe.trainer_ranks // recipe.parallel.pipeline)
    for size in filter(spec.can_be_shared_by, _divisors(most, above=recipe.parallel.context)):
        tokens = min(recipe.trainer.micro_batch_tokens, -(-recipe.longest_sequence // size))
        yield {"parallel.context": size, "trainer.micro_batch_tokens": tokens}


def _larger_sampler_groups(recipe: Recipe, spec: ModelSpec) -> list[int]:
    if recipe.scales_activations_by_tensor:
        return []
    return _divisors(gcd(spec.ffn.experts, recipe.samplers), above=recipe.rollout.expert_parallel)


def _divisors(number: int, above: int) -> list[int]:
    return [each for each in range(above + 1, number + 1) if number % each == 0]


def _merged(remedies: list[Settings]) -> Settings:
    return {key: value for remedy in remedies for key, value in remedy.items()}
