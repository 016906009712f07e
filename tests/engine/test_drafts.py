"""Steps with several tokens for each sequence. Whatever a drafter guesses, the sampler draws what it draws without."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl.drafters.interface import Drafter
from nvfp4_rl.engine.draft_count import DraftCount
from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.rollout.weight_updates import update_sampler
from tests.engine.drafting import assert_same, drafting_in_turn, generated, lookup, mtp
from tests.models import DEEPSEEK, QWEN3, at_qwen3s_widths, random_model, sampler_for

TEXT = [(7 * place * place + 3) % 67 for place in range(70)]
REQUESTS = [
    Request(TEXT[:58], [1, 2], 23),
    Request(TEXT[:3], [3, 4], 12, stop_tokens=frozenset(range(9))),
    Request(TEXT, [5], 4, SamplingParams(0.8, top_k=5)),
    Request(TEXT[:9], [6], 16, stop_rule=lambda tokens, start: len(tokens) == start + 11),
]


class Knowing(Drafter):
    """Each of its guesses is right with the given chance."""

    def __init__(self, model, answers, chance, seed=0):
        super().__init__()
        tokens = torch.zeros(max(each.seed for each in answers) + 1, 9216, dtype=torch.int64)
        for each in answers:
            tokens[each.seed, : len(each.tokens)] = torch.tensor(each.tokens)
        is_wrong = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(seed)) >= chance
        self.guesses = ((tokens + is_wrong) % model.blueprint.spec.vocabulary).to(model.blueprint.device)

    def propose(self, anchors, count, states):
        places = anchors.positions[:, None] + torch.arange(1, count + 1, device=anchors.positions.device)
        return self.guesses[anchors.seeds[:, None], places]

    def absorb(self, done, states):
        pass


@pytest.fixture(scope="module", params=[QWEN3, DEEPSEEK | {"num_hidden_layers": 2}], ids=["grouped", "latent"])
def plain(world, request):
    model = random_model(world, request.param)
    expected = generated(sampler_for(world, model, record_routes=True), REQUESTS)
    assert any(each.stopped for each in expected[2:4])
    return model, expected


COUNTS = st.lists(st.integers(0, 7), min_size=1, max_size=3)


@given(COUNTS, st.sampled_from([0, 0.7, 1]), st.sampled_from([2, 3, 5, 16]), st.booleans(), st.integers(0, 9))
@settings(max_examples=8)
def test_no_guess_changes_a_token_or_leaks_a_page(world, plain, counts, chance, pages, runs_ahead, seed):
    model, expected = plain
    drafter = partial(Knowing, answers=expected, chance=chance, seed=seed)
    sampler = sampler_for(world, model, cache_tokens=pages * PAGE, record_routes=True, drafter=drafter)
    assert_same(generated(drafting_in_turn(sampler, counts, runs_ahead), REQUESTS), expected)
    assert sampler.scheduler.cache.pages.unused == pages


@given(st.integers(0, len(REQUESTS) - 1), st.integers(0, 6), st.sampled_from([3, 16]), st.booleans())
@settings(max_examples=4)
def test_an_aborted_sequence_changes_no_other_and_leaks_no_page(world, plain, which, steps, pages, runs_ahead):
    model, expected = plain
    sampler = sampler_for(world, model, cache_tokens=pages * PAGE, record_routes=True, drafter=lookup)
    drafting_in_turn(sampler, [2], runs_ahead)
    completions = [each for request in REQUESTS for each in sampler.submit(request)]
    for _ in range(steps):
        sampler.step()
    if not (aborted := completions.pop(which)).finished:
        sampler.abort(aborted)
    length = len(aborted.tokens)
    sampler.generate([])
    assert_same(completions, expected[:which] + expected[which + 1 :])
    assert (len(aborted.tokens), sampler.scheduler.cache.pages.unused) == (length, pages)


def test_right_guesses_save_passes_while_the_host_stays_ahead(world, plain):
    model, expected = plain
    sampler = sampler_for(world, model, record_routes=True, drafter=partial(Knowing, answers=expected, chance=1))
    completions, ahead = drafting_in_turn(sampler, [3]).submit(Request(TEXT[:58], [1], 21)), 0
    while sampler.busy:
        sampler.step()
        ahead += sampler._ahead is not None
    assert completions[0].tokens == expected[0].tokens[:-2]
    assert completions[0].passes == 1 + 20 // 4 == 1 + ahead


def test_the_host_stays_ahead_while_sequences_stop_one_after_another(world, plain):
    model, _ = plain
    requests = [
        Request(TEXT[:5], [seed], 40, stop_rule=lambda tokens, _, seed=seed: len(tokens) == 7 + 3 * seed)
        for seed in range(6)
    ]
    expected = generated(sampler_for(world, model), requests)
    sampler = sampler_for(world, model, drafter=partial(Knowing, answers=expected, chance=0.6))
    completions = [drafting_in_turn(sampler, [2]).submit(request)[0] for request in requests]
    ahead = []
    while sampler.busy:
        sampler.step()
        ahead.append(sampler._ahead is not None)
    assert_same(completions, expected)
    assert all(ahead[1:-1]) and len(ahead) > 6


def test_a_later_turn_finds_no_rejected_draft_in_the_cache(world, plain):
    model, expected = plain
    later = [Request([*expected[0].tokens, 9], [6], 3)]
    sampler = sampler_for(world, model, record_routes=True, drafter=partial(Knowing, answers=expected, chance=0.5))
    generated(drafting_in_turn(sampler, [5]), REQUESTS)
    turns = generated(sampler, later)
    assert turns[0].prefilled == 2
    assert_same(turns, generated(sampler_for(world, model, record_routes=True), later))


def test_weights_may_arrive_while_a_step_with_drafts_is_under_way(world, plain):
    model, expected = plain
    sampler = sampler_for(world, model, record_routes=True, drafter=partial(Knowing, answers=expected, chance=0.8))
    completions = drafting_in_turn(sampler, [4]).submit(REQUESTS[0])
    while sampler.busy:
        sampler.step()
        if completions[0].passes % 3 == 0:
            update_sampler(sampler, model, 0)
    assert_same(completions, expected[:2])


def test_drafts_stop_short_of_the_models_last_position(world):
    model = random_model(world, QWEN3 | {"max_position_embeddings": 30})
    requests = [Request(TEXT[:5], [1], 25)]
    expected = generated(sampler_for(world, model, max_length=30), requests)
    sampler = sampler_for(world, model, max_length=30, drafter=partial(Knowing, answers=expected, chance=1))
    assert_same(generated(drafting_in_turn(sampler, [7]), requests), expected)


def test_lookup_finds_a_finished_sample_of_the_same_group_and_of_no_other(world):
    sampler = drafting_in_turn(sampler_for(world, random_model(world), drafter=lookup), [7])
    request = Request(TEXT[:20], [1], 41, group=5)
    first, stranger, twin = (generated(sampler, [replace(request, group=group)])[0] for group in (5, 6, 5))
    assert first.tokens == stranger.tokens == twin.tokens
    assert twin.passes <= 2 + 40 // 8 and min(first.passes, stranger.passes) > 30


def test_lookup_continues_the_longest_run_that_it_finds_in_the_prompt(world):
    sampler = sampler_for(world, random_model(world), drafter=lookup)
    proposed = []
    propose = sampler.drafter.propose
    sampler.drafter.propose = lambda *given: proposed.append(propose(*given)) or proposed[-1]
    prompt = [1, 2, 3, 4, 5, 6, 7, 9, 3, 8, 1, 2, 3]  # the last 3 was followed by 8, and the last 1 2 3 by 4
    generated(sampler, [Request(prompt[:-1], [1], 1)])  # so that the next step has only the last token
    generated(drafting_in_turn(sampler, [4]), [Request(prompt, [1], 1)])
    assert proposed[0].tolist() == [[4, 5, 6, 7]]


def seconds_a_token(rate, cost_of_a_draft, steps=3000, sequences=8):
    """Return that of a simulated sampler as a multiple of what the best fixed count would give."""
    count = DraftCount(most=7)
    generator = torch.Generator().manual_seed(0)
    seconds = tokens = 0
    for _ in range(steps):
        drafts = count.choose()
        accepted = (torch.rand(sequences, drafts, generator=generator) < rate).cumprod(1).sum(1).tolist()
        count.observe(sequences, drafts, accepted, 1 + cost_of_a_draft * drafts)
        seconds += 1 + cost_of_a_draft * drafts
        tokens += 1 + sum(accepted) / sequences
    best = min((1 + cost_of_a_draft * drafts) / sum(rate**n for n in range(drafts + 1)) for drafts in range(8))
    return seconds / tokens / best


@pytest.mark.parametrize("rate", [0, 0.2, 0.62, 0.9])
@pytest.mark.parametrize("cost_of_a_draft", [0.03, 0.15, 0.9])
def test_the_number_of_drafts_follows_cost_and_acceptance(rate, cost_of_a_draft):
    assert seconds_a_token(rate, cost_of_a_draft) < 1.03


@pytest.mark.gpu
def test_drafts_change_nothing_at_the_real_widths_past_8k_tokens(world):
    model = at_qwen3s_widths(world)
    sampler_of = partial(sampler_for, world, model, max_batch=32, max_length=9216, cache_tokens=32768)
    requests = [Request(TEXT * 116, [1, 2], 200), *(Request(TEXT[:n], [n], 6 * n) for n in range(3, 33))]
    expected = generated(sampler_of(), requests)
    for drafter in (lookup, partial(mtp, cache_tokens=32768), partial(Knowing, answers=expected, chance=0.7)):
        assert_same(generated(drafting_in_turn(sampler_of(drafter=drafter), [3, 3, 7, 0, 1]), requests), expected)
