"""Recurrent states and windows through all that a sampler does to them. The trainer's forward is the reference."""

import json
from functools import partial

import pytest
import torch

from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.rollout.weight_updates import update_sampler
from tests.engine.drafting import assert_same, drafting_in_turn, generated, lookup, mtp
from tests.engine.test_drafts import Knowing
from tests.engine.test_exactness import largest_gap
from tests.models import GPT_OSS, QWEN3_5_MOE, random_model, random_tokens, sampler_for

TEXT = [(7 * place * place + 3) % 67 for place in range(150)]
REQUESTS = [Request(TEXT[:120], [1, 2], 20), Request(TEXT[:1], [3], 30, stop_tokens=frozenset(range(4)))]


@pytest.fixture(scope="module", params=[QWEN3_5_MOE, GPT_OSS], ids=["recurrent", "windows"])
def plain(world, request):
    model = random_model(world, request.param, Precision())
    expected = generated(poisoned(world, model), REQUESTS)
    assert largest_gap(model, [expected]) == 0
    return model, expected


def poisoned(world, model, step_tokens=50, **options):
    """Return a sampler in which a part of the cache that was never written shows."""
    sampler = sampler_for(world, model, step_tokens=step_tokens, **{"cache_sequences": 6} | options)
    for tensor in sampler._executor.states.tensors:
        tensor.view(torch.uint8).fill_(0xFF)  # a NaN in every floating-point format
    return sampler


def test_samples_share_their_prompt_and_pages_leave_the_window(world, plain):
    model, expected = plain
    assert [each.prefilled for each in expected] == [120, 1, 1]
    cache = poisoned(world, model).scheduler.cache
    assert cache.snapshots or cache.windows.pages.count < cache.pages.count


@pytest.mark.parametrize(("chance", "runs_ahead"), [(1, True), (0.6, True), (0.6, False)])
def test_drafts_change_nothing_and_a_later_turn_goes_on_from_the_last(world, plain, chance, runs_ahead):
    model, expected = plain
    sampler = poisoned(world, model, drafter=partial(Knowing, answers=expected, chance=chance))
    assert_same(generated(drafting_in_turn(sampler, [7, 7, 2, 0], runs_ahead), REQUESTS), expected)
    turns = generated(sampler, [Request([*each.tokens, 9], [1], 3) for each in expected])
    assert [each.prefilled for each in turns] == [2, 2, 2]
    assert largest_gap(model, [turns]) == 0


@pytest.mark.parametrize("limit", [{"cache_tokens": 4 * PAGE}, {"cache_sequences": 1}], ids=["pages", "sequences"])
def test_a_small_cache_changes_nothing(world, plain, limit):
    model, _ = plain
    sampler = poisoned(world, model, **limit)
    groups = sampler.generate([Request(TEXT[:60], [1, 2], 72)] if "cache_tokens" in limit else REQUESTS)
    assert largest_gap(model, groups) == 0
    assert sampler.scheduler.cache.pages.unused == sampler.scheduler.cache.pages.count


def test_preemption_changes_nothing(world, plain):
    model, _ = plain
    sampler = poisoned(world, model, cache_tokens=3 * PAGE)
    assert largest_gap(model, sampler.generate([Request(TEXT[:58], [1, 2, 3], 10), Request(TEXT[1:59], [4], 10)])) == 0
    assert sampler.scheduler.preemptions


@pytest.mark.parametrize("keeps_its_cache", [False, True])
def test_weights_may_arrive_while_a_step_with_drafts_is_under_way(world, plain, keeps_its_cache):
    model, expected = plain
    sampler = poisoned(
        world,
        model,
        step_tokens=200,
        drafter=partial(Knowing, answers=expected, chance=0.8),
        keeps_cache=keeps_its_cache,
    )
    completions = drafting_in_turn(sampler, [4]).submit(REQUESTS[0])
    for step in range(100):
        if sampler.busy:
            sampler.step()
        if step in (3, 6):
            update_sampler(sampler, model, 0)
    assert_same(completions, expected[:2])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "layers"), [("Qwen/Qwen3.5-35B-A3B", 4), ("openai/gpt-oss-20b", 2)])
def test_no_gap_at_the_real_widths_past_8k_tokens(world, name, layers):
    """With chunked prefill, prefix hits, preemption and drafts."""
    config = json.loads((SHIPPED / f"models/{name}.json").read_text())
    config.get("text_config", config).update(num_hidden_layers=layers)
    model = random_model(world, config, Precision(overrides=[{"layers": layers - 1, "format": "bf16"}]))
    model.embedding.word_embeddings.weight.data.normal_()
    prompt = partial(random_tokens, vocabulary=150_000)
    sampler_of = partial(poisoned, world, model, 3000, max_batch=32, max_length=9216, cache_sequences=24)

    # The first four outgrow the tight cache, and push out the long ones.
    short = [Request(prompt(n), [n], 9 * n) for n in range(22, 2, -1)]
    requests = [*short[:4], Request(prompt(8192 - 60), [1, 2], 200), *short[4:]]
    sampler = sampler_of(cache_tokens=32768)
    expected = generated(sampler, requests)
    hits = generated(sampler, [Request(expected[4].tokens + prompt(700), [4, 5], 9)])
    assert [each.prefilled for each in hits] == [701, 1]
    for some in (expected[:6], expected[6:], hits):
        assert largest_gap(model, [some]) == 0

    tight = sampler_of(cache_tokens=8192 + 14 * PAGE)
    preempted = generated(tight, requests)
    assert_same(preempted, expected)
    assert tight.scheduler.preemptions
    assert preempted[5].prefilled > 1
    drafters = [lookup, partial(Knowing, answers=expected, chance=0.7)]
    for drafter in drafters + [partial(mtp, cache_tokens=32768)] * ("Qwen" in name):
        drafting = drafting_in_turn(sampler_of(cache_tokens=32768, drafter=drafter), [3, 3, 7, 0])
        assert_same(generated(drafting, requests), expected)
