import math

import pytest
import torch

from nvfp4_rl.backends.differentiable import token_logprobs
from tests.helpers import assert_same_function, randn, wide_copies


def test_logprobs_and_entropy_are_computed_in_chunks(backend, device, monkeypatch):
    kind = type(backend)
    chunk_rows, matmul = [], kind.matmul
    monkeypatch.setattr(kind, "logits_at_a_time", 1)
    monkeypatch.setattr(kind, "matmul", lambda self, x, *rest: chunk_rows.append(len(x)) or matmul(self, x, *rest))
    hidden, weight = randn(300, 64, device=device), randn(5003, 64, device=device, scale=0.2)
    tokens, temperature = torch.randint(0, 5003, (300,)), torch.rand(300) + 0.5
    wide_hidden, wide_weight = wide_copies(hidden, weight)
    expected = torch.distributions.Categorical(logits=wide_hidden @ wide_weight.T / temperature[:, None])

    actual = token_logprobs(backend, hidden, weight, tokens.to(device), temperature.to(device))
    assert_same_function(
        actual, [hidden, weight], [expected.log_prob(tokens), expected.entropy()], [wide_hidden, wide_weight]
    )
    assert chunk_rows == [128, 128, 44] * 2


def test_temperature_applies_to_sampling_and_scoring(backend, device):
    draws = 4000
    logits = torch.tensor([[0.0, math.log(3)]], device=device).repeat(draws, 1)
    temperature, counter = torch.full((draws,), 0.5, device=device), torch.arange(draws, device=device)
    for seeds, positions in [(counter, counter * 0), (counter * 0, counter)]:
        tokens = backend.sample(logits, temperature, seeds, positions)
        assert tokens.float().mean().item() == pytest.approx(0.9, abs=0.02)
    probabilities = backend.score(logits, tokens, temperature).logprob.exp()
    assert torch.allclose(probabilities, 0.1 + 0.8 * tokens)


def test_sampling_a_large_vocabulary(backend, device):
    draws, favourite = 2000, 4999
    logits = torch.zeros(draws, 5001, device=device)
    logits[:, favourite] = math.log(5000)
    counter, ones = torch.arange(draws, device=device), torch.ones(draws, device=device)
    tokens = backend.sample(logits, ones, counter, counter)
    assert (tokens == favourite).float().mean().item() == pytest.approx(0.5, abs=0.04)
    assert tokens[tokens != favourite].float().mean().item() == pytest.approx(2500, abs=200)
    assert torch.equal(backend.sample(logits[7:9], ones[7:9], counter[7:9], counter[7:9]), tokens[7:9])
    assert (backend.sample(logits, ones * 0, counter, counter) == favourite).all()
