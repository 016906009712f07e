import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from nvfp4_rl.backends.differentiable import token_logprobs
from nvfp4_rl.backends.operands import RaggedSets
from nvfp4_rl.backends.reference import Reference
from tests.backends.truncation_cases import assert_truncates_by_definition, awkward_rows, rules_of
from tests.helpers import assert_same_function, randn, wide_copies

RULES = st.tuples(st.integers(0, 80), st.just(1.0) | st.floats(0.01, 0.99), st.booleans())


@given(st.lists(RULES, min_size=1, max_size=5), st.floats(0.3, 2), st.integers(0, 99))
def test_the_kept_tokens_are_those_of_transformers(rules, temperature, seed):
    logits = 3 * torch.randn(len(rules), 67, generator=torch.Generator().manual_seed(seed))
    masked = logits.clone()
    Reference(logits.device).truncate(masked, torch.full((len(rules),), temperature), rules_of(rules))
    for row, actual, (top_k, top_p, _) in zip(logits, masked, rules, strict=True):
        expected = row[None].double() / temperature
        if top_k:
            expected = TopKLogitsWarper(top_k)(None, expected)
        if top_p < 1:
            expected = TopPLogitsWarper(top_p)(None, expected)
        assert torch.equal(actual, row.masked_fill(expected[0].isinf(), -torch.inf))


def test_only_listed_sets_are_capped_and_ties_go_to_the_lower_tokens(backend):
    lists = assert_truncates_by_definition(backend, *awkward_rows(9001))
    assert lists[8].tolist() == list(range(512))


def scored_in_sets(backend, sizes):
    """Return the inputs, the sets as a mask, and the four scores. The sets are not the most likely tokens."""
    device = backend.device
    hidden, weight = randn(len(sizes), 64, device=device), randn(1003, 64, device=device, scale=0.2)
    sets = [torch.randperm(1003)[:size].sort().values for size in sizes.tolist()]
    tokens, temperature = torch.stack([each[len(each) // 2] for each in sets]), torch.rand(len(sizes)) + 0.5
    kept = RaggedSets(*(each.to(device) for each in (torch.cat(sets).int(), sizes.cumsum(0) - sizes, sizes)))
    is_kept = torch.stack([torch.isin(torch.arange(1003), each) for each in sets])
    scores = token_logprobs(backend, hidden, weight, tokens.to(device), temperature.to(device), kept)
    return (hidden, weight, tokens, temperature), is_kept, scores


@pytest.mark.parametrize("first", [0, 2], ids=["with the whole vocabulary's", "alone"])
def test_scores_within_sets_have_the_gradient_of_a_masked_softmax(backend, monkeypatch, first):
    monkeypatch.setattr(type(backend), "logits_at_a_time", 1)
    (hidden, weight, tokens, temperature), is_kept, actual = scored_in_sets(
        backend, torch.tensor([1, 2, 8, 512, 3] * 30)
    )
    wide = wide_copies(hidden, weight)
    logits = wide[0] @ wide[1].T / temperature[:, None]
    whole, among = (torch.distributions.Categorical(logits=each) for each in (logits, logits.where(is_kept, -1e4)))
    expected = [whole.log_prob(tokens), whole.entropy(), among.log_prob(tokens), among.entropy()]
    assert_same_function(actual[first:], [hidden, weight], expected[first:], wide)


def test_a_set_of_one_gives_no_gradient(backend):
    (hidden, *_), _, (*_, logprobs, entropy) = scored_in_sets(backend, torch.tensor([1] * 40 + [2]))
    (logprobs + entropy).sum().backward()
    assert not logprobs[:-1].any() and not hidden.grad[:-1].any()
    assert hidden.grad[-1].any()
