"""Steps with several tokens for each sequence. Whatever a drafter guesses, the sampler draws what it draws without."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.families.mixers import PAGE
from tests.models import DEEPSEEK, QWEN3, random_model, sampler_for

TEXT = [(7 * place * place + 3) % 67 for place in range(70)]
REQUESTS = [
    Request(TEXT[:58], [1, 2], 13),
    Request(TEXT[:3], [3, 4], 12, stop_tokens=frozenset(range(9))),
    Request(TEXT, [5], 7, SamplingParams(0.8, top_k=5)),
]


class Knowing:
    """Guesses `length` tokens, each right with the given chance."""

    def __init__(self, answers, length, chance, seed=0):
        self.answers = {each.seed: each.tokens for each in answers}
        self.length, self.chance, self.rng = length, chance, Random(seed)

    def propose(self, completion, most):
        ahead = (self.answers[completion.seed] + [0] * self.length)[len(completion.tokens) :][: self.length]
        return [token if self.rng.random() < self.chance else (token + 1) % 67 for token in ahead]


def generated(sampler, requests=REQUESTS):
    return [completion for group in sampler.generate(requests) for completion in group]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.tokens, ours.logprobs, ours.stopped) == (theirs.tokens, theirs.logprobs, theirs.stopped)
        assert np.array_equal(ours.routes, theirs.routes)


@pytest.fixture(scope="module", params=[QWEN3, DEEPSEEK | {"num_hidden_layers": 2}], ids=["grouped", "latent"])
def plain(world, request):
    model = random_model(world, request.param)
    expected = generated(sampler_for(world, model, record_routes=True))
    assert any(each.stopped for each in expected)
    return model, expected


@given(st.integers(1, 6), st.sampled_from([0, 0.7, 1]), st.integers(2, 8), st.integers(0, 9))
@settings(max_examples=5)
def test_no_guess_changes_a_token_or_leaks_a_page(world, plain, length, chance, pages, seed):
    model, expected = plain
    sampler = sampler_for(world, model, cache_tokens=pages * PAGE, record_routes=True)
    sampler.scheduler.drafter = Knowing(expected, length, chance, seed)
    assert_same(generated(sampler), expected)
    assert sampler.scheduler.cache.pages.unused == pages


def test_right_guesses_save_passes(world, plain):
    model, expected = plain
    sampler = sampler_for(world, model, record_routes=True)
    sampler.scheduler.drafter = Knowing(expected, length=3, chance=1)
    completions, passes = sampler.submit(Request(TEXT[:58], [1], 13)), 0
    while sampler.busy:
        sampler.step()
        passes += 1
    assert_same(completions, expected[:1])
    assert passes == 1 + 12 // 4


def test_a_later_turn_finds_no_rejected_draft_in_the_cache(world, plain):
    model, expected = plain
    later = [Request([*expected[0].tokens, 9], [6], 3)]
    sampler = sampler_for(world, model, record_routes=True)
    sampler.scheduler.drafter = Knowing(expected, length=5, chance=0.5)
    generated(sampler)
    sampler.scheduler.drafter = None
    turns = generated(sampler, later)
    assert turns[0].prefilled == 2
    assert_same(turns, generated(sampler_for(world, model, record_routes=True), later))
