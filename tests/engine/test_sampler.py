from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl.engine.requests import Request
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.rollout.weight_updates import update_sampler
from tests.engine.drafting import drafting_in_turn, lookup
from tests.models import random_model, random_tokens, sampler_for

LENGTHS = [1, 2, 63, 64, 65, 66, 128, 129, 150]
REQUESTS = st.tuples(st.sampled_from(LENGTHS), st.integers(1, 3))


@pytest.fixture(scope="module")
def roomy(world):
    """Beginnings of one text, each sample by itself in one pass, with nothing in the cache."""
    model, text = random_model(world), [(7 * place * place + 3) % 67 for place in range(150)]
    sampler, expected = sampler_for(world, model, record_routes=True), {}
    for length in LENGTHS:
        for seed in range(3):
            sampler.scheduler.cache.forget()
            [[alone]] = sampler.generate([Request(text[:length], [seed], 3)])
            assert alone.prefilled == length
            expected.setdefault(length, []).append(alone)
    return model, text, expected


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


@pytest.mark.parametrize("drafter", [None, lookup], ids=["plain", "drafts"])
def test_a_graphs_padding_and_stale_inputs_change_nothing(world, monkeypatch, drafter):
    """A CPU has no graphs, so one that computes again stands in."""
    model = random_model(world)
    requests = [Request(random_tokens(n), list(range(9)), n // 10) for n in (70, 30)]
    expected = responses(sampler_for(world, model).generate(requests))
    sampler = sampler_for(world, model, drafter=drafter)
    sampler.runs_ahead = True
    if drafter:
        drafting_in_turn(sampler, [2, 2, 0])
    executor = sampler._executor

    class Graph:
        def replay(self):
            [(inputs, _, outputs)] = (entry for entry in executor._graphs.values() if entry[1] is self)
            for kept, new in zip(outputs, executor._forward(inputs, fixed_size=True), strict=True):
                if isinstance(kept, torch.Tensor):
                    kept.copy_(new)

    if world.device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
        executor._graph_pool = "a pool"
    assert responses(sampler.generate(requests)) == responses(sampler.generate(requests)) == expected
    assert {10, 16} <= {shape.sequences for shape in executor._graphs}


def test_a_group_is_prefilled_once(world):
    sampler, tokens_seen = sampler_for(world, random_model(world)), []
    sampler.model.register_forward_pre_hook(lambda _, args: tokens_seen.append(len(args[0].tokens)))
    sampler.generate([Request(random_tokens(70), list(range(8)), 1)])
    assert tokens_seen[:2] == [70, 7]


def test_a_stop_token_ends_the_response_and_is_part_of_it(world):
    sampler, prompt = sampler_for(world, random_model(world)), random_tokens(5)
    [[free]] = sampler.generate([Request(prompt, [7], 20)])
    stop = free.response[6]
    [[stopped]] = sampler.generate([Request(prompt, [7], 20, stop_tokens=frozenset({stop}))])
    assert stopped.response == free.response[: free.response.index(stop) + 1]
    assert (stopped.stopped, free.stopped, len(free.response)) == (True, False, 20)


@pytest.mark.parametrize("exact", [True, False])
def test_running_ahead_changes_nothing_across_stops_later_turns_and_updates(world, exact):
    models = [random_model(world, seed=seed, exact=exact) for seed in (1, 2)]
    stops = frozenset(range(6))
    requests = [Request(random_tokens(length), [1, 2, 3], 40, stop_tokens=stops) for length in (55, 7)]

    def play(runs_ahead):
        sampler = sampler_for(world, models[0], record_routes=True)
        sampler.runs_ahead = runs_ahead
        completions = [completion for request in requests for completion in sampler.submit(request)]
        for _ in range(4):
            sampler.step()
        assert (sampler._ahead is not None) == runs_ahead
        update_sampler(sampler, models[1], version=1)
        sampler.generate([])
        assert sum(completion.stopped for completion in completions) > 3
        turns = sampler.generate(Request([*completion.tokens, 9], [4], 3) for completion in completions)
        completions += [turn for (turn,) in turns]
        return [(each.tokens, each.versions, len(each.routes), each.prefilled) for each in completions]

    assert play(runs_ahead=True) == play(runs_ahead=False)


def test_the_sampler_keeps_no_original_of_a_quantized_weight(world):
    layers = sampler_for(world, random_model(world)).model.decoder.layers
    assert list(layers[0].mlp.experts.linear_fc1.parameters()) == []
    assert layers[1].mlp.experts.linear_fc1.weight.dtype == torch.bfloat16


def test_a_nan_weight_stops_the_sampler(world):
    model = random_model(world)
    sampler = sampler_for(world, model)
    model.decoder.layers[0].mlp.experts.linear_fc2.weight.data[:, 0, 0] = torch.nan
    model.refresh()
    update_sampler(sampler, model, 1)
    with pytest.raises(FloatingPointError, match="not finite"):
        sampler.generate([Request([1, 2], [0], 3)])


@given(st.lists(REQUESTS, min_size=1, max_size=4), st.integers(3, 8), st.integers(1, 5), st.integers(7, 200))
@settings(max_examples=8)
def test_no_schedule_changes_an_output(world, roomy, shapes, pages, max_batch, step_tokens):
    model, text, expected = roomy
    sampler = sampler_for(
        world, model, max_batch, cache_tokens=pages * PAGE, step_tokens=step_tokens, record_routes=True
    )
    sampler.runs_ahead = True
    groups = sampler.generate(Request(text[:length], list(range(samples)), 3) for length, samples in shapes)
    for completion in (completion for group in groups for completion in group):
        alone = expected[len(completion.request.prompt)][completion.index]
        assert (completion.tokens, completion.logprobs) == (alone.tokens, alone.logprobs)
        assert np.array_equal(completion.routes, alone.routes)


def test_a_later_turn_prefills_only_what_is_new_until_the_weights_change(world):
    model = random_model(world)
    sampler, tokens, prefilled = sampler_for(world, model), [], []
    for _ in range(10):
        [[turn]] = sampler.generate([Request(tokens + random_tokens(15), [0], 5)])
        tokens = turn.tokens
        prefilled.append(turn.prefilled)
    assert prefilled == [15] + [16] * 9  # the last token of a reply has not been an input yet
    update_sampler(sampler, model, version=1)
    [[again]] = sampler.generate([turn.request])
    assert (again.prefilled, again.tokens, again.logprobs) == (195, turn.tokens, turn.logprobs)


def test_a_groups_prompt_is_prefilled_once_after_an_update_too(world):
    model = random_model(world)
    sampler = sampler_for(world, model)
    group = sampler.submit(Request(random_tokens(100), list(range(4)), 20))
    for _ in range(6):
        sampler.step()
    before, responses = sum(each.prefilled for each in group), sum(len(each.response) for each in group)
    update_sampler(sampler, model, version=1)
    sampler.generate([])
    assert sum(each.prefilled for each in group) - before == 99 + 4 + responses
