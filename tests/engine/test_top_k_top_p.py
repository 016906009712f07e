from unittest.mock import patch

import pytest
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


@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.95, 1 - 1e-12])
@pytest.mark.parametrize("top_k", [None, 20, 5000])
def test_a_large_vocabulary_keeps_the_fewest_tokens_that_reach_top_p(device, top_k, top_p):
    """The rows are wide, flat, negative, apart only in their low bits, full of ties, signed zeros, and masked."""
    x = torch.randn(8, 8192)
    rows = [4 * x[0], x[1] / 100, x[2] - 50, 8 + x[3] / 1e3, -8 + x[4] / 1e3, x[5].round(), x[6] * 0, x[7].relu().log()]
    logits, temperature = torch.stack(rows).to(device), torch.full((8,), 0.7, device=device)
    ranked = logits.sort(1, descending=True).values[:, :top_k]
    sums = (((ranked - ranked[:, :1]) / temperature[:, None]).exp() * 2.0**32).long().cumsum(1).double()
    lowest = ranked.gather(1, (sums < top_p * sums[:, -1:]).sum(1, keepdim=True))
    kept = truncated(logits, temperature, SamplingParams(0.7, top_k, top_p))
    assert torch.equal(kept, logits.masked_fill(logits < lowest, -torch.inf))


def test_more_rows_than_are_drawn_at_once(world):
    sampler, prompt = sampler_for(world, random_model(world)), random_tokens(5)
    rule, seeds = SamplingParams(top_p=0.9), [(1 << 62) + number for number in range(7)]
    [together] = sampler.generate([Request(prompt, seeds, 4, rule)])
    with patch("nvfp4_rl.engine.top_k_top_p._ROWS_AT_ONCE", 3):
        [apart] = sampler.generate([Request(prompt, seeds, 4, rule)])
    assert [(each.tokens, each.logprobs) for each in apart] == [(each.tokens, each.logprobs) for each in together]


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
