import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.engine.top_k_top_p import truncated
from tests.models import random_model, random_tokens, sampler_for


@given(st.none() | st.integers(1, 80), st.none() | st.floats(0.01, 0.99), st.floats(0.3, 2), st.integers(0, 99))
def test_the_kept_tokens_are_those_of_transformers(top_k, top_p, temperature, seed):
    logits = 3 * torch.randn(5, 67, generator=torch.Generator().manual_seed(seed))
    expected = logits.double() / temperature
    if top_k:
        expected = TopKLogitsWarper(top_k)(None, expected)
    if top_p:
        expected = TopPLogitsWarper(top_p)(None, expected)
    kept = truncated(logits, torch.full((5,), temperature), SamplingParams(temperature, top_k, top_p))
    assert torch.equal(kept, logits.masked_fill(expected.isinf(), -torch.inf))


def test_they_change_only_their_own_requests_in_a_batch(world):
    sampler, prompt = sampler_for(world, random_model(world)), random_tokens(5)
    alone = sampler.generate([Request(prompt, [1, 2], 12)])[0]
    [greedy] = sampler.generate([Request(prompt, [1], 12, SamplingParams(temperature=0))])[0]
    rules = [SamplingParams(), SamplingParams(top_k=67), SamplingParams(top_k=1), SamplingParams(top_p=1e-6)]
    free, wide, top_one, tiny_p = sampler.generate(Request(prompt, [1, 2], 12, rule) for rule in rules)
    for group in (free, wide):
        assert [(each.tokens, each.logprobs) for each in group] == [(each.tokens, each.logprobs) for each in alone]
    assert all((each.tokens, each.logprobs) == (greedy.tokens, greedy.logprobs) for each in top_one + tiny_p)
    assert alone[0].tokens != greedy.tokens
