import math

import pytest
import torch

from nvfp4_rl.engine.releasable import ReleasableMemory
from nvfp4_rl.kernels import linear, logprobs
from nvfp4_rl.kernels.sampling import sample
from tests.helpers import assert_same_function, randn, wide_copies


def test_logprobs_and_entropy_are_computed_in_chunks(device, monkeypatch):
    chunk_rows, matmul = [], linear.matmul
    monkeypatch.setattr(logprobs, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(linear, "matmul", lambda x, *rest: chunk_rows.append(len(x)) or matmul(x, *rest))
    hidden, weight = randn(300, 64, device=device), randn(5003, 64, device=device, scale=0.2)
    tokens, temperature = torch.randint(0, 5003, (300,)), torch.rand(300) + 0.5
    wide_hidden, wide_weight = wide_copies(hidden, weight)
    expected = torch.distributions.Categorical(logits=wide_hidden @ wide_weight.T / temperature[:, None])

    actual = logprobs.token_logprobs(hidden, weight, tokens.to(device), temperature.to(device), True)
    assert_same_function(
        actual, [hidden, weight], [expected.log_prob(tokens), expected.entropy()], [wide_hidden, wide_weight]
    )
    assert chunk_rows == [128, 128, 44] * 2


def test_temperature_applies_to_sampling_and_scoring(device):
    draws = 4000
    logits = torch.tensor([[0.0, math.log(3)]], device=device).repeat(draws, 1)
    temperature, counter = torch.full((draws,), 0.5, device=device), torch.arange(draws, device=device)
    for seeds, positions in [(counter, counter * 0), (counter * 0, counter)]:
        tokens = sample(logits, temperature, seeds, positions)
        assert tokens.float().mean().item() == pytest.approx(0.9, abs=0.02)
    probabilities = logprobs.score(logits, tokens, temperature)[0].exp()
    assert torch.allclose(probabilities, 0.1 + 0.8 * tokens)


def test_sampling_a_large_vocabulary(device):
    draws, favourite = 2000, 4999
    logits = torch.zeros(draws, 5001, device=device)
    logits[:, favourite] = math.log(5000)
    counter, ones = torch.arange(draws, device=device), torch.ones(draws, device=device)
    tokens = sample(logits, ones, counter, counter)
    assert (tokens == favourite).float().mean().item() == pytest.approx(0.5, abs=0.04)
    assert tokens[tokens != favourite].float().mean().item() == pytest.approx(2500, abs=200)
    assert torch.equal(sample(logits[7:9], ones[7:9], counter[7:9], counter[7:9]), tokens[7:9])
    assert (sample(logits, ones * 0, counter, counter) == favourite).all()


@pytest.mark.gpu
def test_released_memory_is_free_and_graphs_survive():
    x, y = torch.empty(1 << 28, device="cuda"), torch.empty(3, 5, device="cuda", dtype=torch.bfloat16)
    memory = ReleasableMemory([x, y])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y.copy_(x[-15:].view(3, 5))
    memory.release()
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):  # nothing is mapped there any more
        from nvfp4_rl.engine.releasable import _checked

        _checked(memory._driver.cuMemRetainAllocationHandle(x.data_ptr()))
    memory.restore()
    x.fill_(2.0)
    graph.replay()
    assert y.tolist() == [[2.0] * 5] * 3
    memory.release()
