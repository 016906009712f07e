import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.backends.operands import PAGE
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.engine.scheduler import SCRATCH_PAGE, Scheduler, pages_for
from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.weight_updates import update_sampler
from tests.models import random_model, random_tokens, sampler_for
from tests.processes import TINY


def responses(groups):
    return [[completion.response for completion in group] for group in groups]


def test_responses_do_not_depend_on_batch_or_cache_size(world):
    model = random_model(world)
    requests = [Request(random_tokens(length), [1, 2, 3], 30) for length in (50, 64, 7, 120)]
    expected = responses(sampler_for(world, model).generate(requests))
    assert expected[0][0] != expected[0][1]
    cramped = sampler_for(world, model, cache_tokens=3 * PAGE)
    assert responses(cramped.generate(requests)) == expected
    assert cramped.scheduler.preemptions > 0
    assert responses(sampler_for(world, model, max_batch=2).generate(requests[::-1])) == expected[::-1]


def test_a_group_is_prefilled_once(world):
    sampler, tokens_seen = sampler_for(world, random_model(world)), []
    sampler.model.register_forward_pre_hook(lambda _, args: tokens_seen.append(len(args[0].tokens)))
    sampler.generate([Request(random_tokens(70), list(range(8)), 1)])
    assert tokens_seen == [70]


def test_a_stop_token_ends_the_response_and_is_part_of_it(world):
    sampler, prompt = sampler_for(world, random_model(world)), random_tokens(5)
    [[free]] = sampler.generate([Request(prompt, [7], 20)])
    stop = free.response[6]
    [[stopped]] = sampler.generate([Request(prompt, [7], 20, stop_tokens=frozenset({stop}))])
    assert stopped.response == free.response[: free.response.index(stop) + 1]
    assert (stopped.stopped, free.stopped, len(free.response)) == (True, False, 20)


def test_the_sampler_keeps_no_original_of_a_quantized_weight(world):
    layers = sampler_for(world, random_model(world)).model.decoder.layers
    assert list(layers[0].mlp.experts.linear_fc1.parameters()) == []
    assert layers[1].mlp.experts.linear_fc1.weight.dtype == torch.bfloat16


def test_a_nan_weight_stops_the_sampler(world):
    model = random_model(world)
    sampler = sampler_for(world, model)
    model.decoder.layers[0].mlp.experts.linear_fc2.weight.data[:, 0, 0] = torch.nan
    model.requantize()
    update_sampler(sampler, model, 1)
    with pytest.raises(FloatingPointError, match="not finite"):
        sampler.generate([Request([1, 2], [0], 3)])


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(UserError, match=r"129 tokens of cache, and rollout\.cache_tokens gives 128"):
        Scheduler(pages=2, max_batch=4).add(Request([1] * 100, [0], 30))


@given(
    st.lists(st.tuples(st.sampled_from([1, 63, 64, 65, 128]), st.integers(1, 5), st.integers(1, 129)), max_size=6),
    st.integers(4, 9),
    st.integers(1, 6),
)
def test_every_request_finishes_and_no_slot_has_two_writers(shapes, pages, max_batch):
    scheduler = Scheduler(pages, max_batch)
    groups = [scheduler.add(Request([1] * length, list(range(size)), new)) for length, size, new in shapes]
    while scheduler.running or scheduler.waiting:
        active = [member for admission in scheduler.admit() for member in admission.members]
        if not active:
            scheduler.make_room()
            active = list(scheduler.running)
            held = [page for table in scheduler.running.values() for page in table]
            written = [scheduler.running[c][(len(c.tokens) - 1) // PAGE] for c in active]
            assert all(held.count(page) == 1 and page != SCRATCH_PAGE for page in written)
        assert active
        assert len(scheduler.running) <= max_batch
        for completion in active:
            completion.tokens.append(1)
            completion.logprobs.append(0.0)
            if completion.finished:
                scheduler.remove(completion)
    assert [[len(c.response) for c in group] for group in groups] == [[new] * size for _, size, new in shapes]
    assert sorted(scheduler._free) == list(range(1, pages + 1))


@given(st.lists(st.integers(1, 12_000), min_size=1, max_size=8))
def test_a_prefill_exceeds_its_budget_only_for_a_single_sequence(lengths):
    scheduler = Scheduler(pages=2000, max_batch=8)
    for length in lengths:
        scheduler.add(Request([0] * length, [0], 1))
    while scheduler.waiting:
        admitted = [len(admission.members[0].tokens) for admission in scheduler.admit()]
        assert len(admitted) == 1 or 0 < sum(admitted) <= 8192


@given(st.integers(1, 300), st.integers(1, 200), st.integers(1, 4), st.integers(2, 8), st.data())
def test_the_default_cache_holds_a_whole_batch(prompt_limit, response_limit, prompts, samples, data):
    limits = [f"data.max_prompt_tokens={prompt_limit}", f"rollout.max_tokens={response_limit}"]
    recipe = load_recipe(TINY, [*limits, f"rollout.prompts={prompts}", f"rollout.samples={samples}"])
    scheduler = Scheduler(pages_for(recipe.cache_tokens), recipe.rollout.max_batch)
    for _ in range(prompts):
        scheduler.add(Request([0] * data.draw(st.integers(1, prompt_limit)), list(range(samples)), response_limit))
    scheduler.admit()
    for completion in scheduler.running:
        completion.tokens += [0] * response_limit
    scheduler.make_room()
    assert (len(scheduler.running), scheduler.preemptions) == (prompts * samples, 0)
