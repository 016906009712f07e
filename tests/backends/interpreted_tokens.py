"""The kernels that take a token at a time, in Triton's interpreter. Their backward runs too."""

import math

import pytest
import torch

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.differentiable import combine, swiglu
from nvfp4_rl.backends.gpu.portable import Portable
from nvfp4_rl.backends.operands import Rotary, Scaled, ScoreGradients, rotary_table
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.families.spec import MoE, Rope, SigmoidRouter
from tests.backends.interpreted import CPU, assert_close
from tests.backends.truncation_cases import assert_truncates_by_definition, awkward_rows
from tests.helpers import assert_same_bits, wide_copies

KERNELS = Portable(CPU)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_as_the_reference(function, inputs):
    """Compare the outputs of `function(backend, *inputs)`, and the gradients of a random projection of them."""
    results = []
    for backend in (KERNELS, Reference(CPU)):
        outputs = function(backend, *inputs)
        real = [output for output in outputs if output.is_floating_point()]
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(output.shape, generator=generator) for output in real]
        results.append([*outputs, *torch.autograd.grad(real, inputs, upstream)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_rms_norm():
    assert_as_the_reference(lambda backend, x, weight: [backend.rms_norm(x, weight, 0.1)], leaves((19, 96), 96))


@pytest.mark.parametrize(("normed", "share", "queries"), [(True, 1, 3), (False, 1, 3), (True, 0.5, 3), (True, 1, 0)])
def test_qk_norm_and_rotation(normed, share, queries):
    qkv, *norms = leaves((9, 2, queries + 2, 32), *[32] * 2 * normed)
    positions = torch.randint(100, (9,), dtype=torch.int32)
    rotary = Rotary(rotary_table(100, 32, Rope(1e4, share), CPU), int(32 * share), *(norms or [None, None]), 0.1)
    assert_as_the_reference(lambda backend, *_: backend.split_heads(qkv, positions, rotary), [qkv, *norms])

    slots = torch.tensor([5, 2], dtype=torch.int32)
    ours, expected = torch.zeros(2, 2, 8, 2, 32)
    with torch.no_grad():
        for backend, cache in [(KERNELS, ours), (Reference(CPU), expected)]:
            backend.split_heads_into(qkv[:2], positions[:2], rotary, *cache, slots)
    assert_close(ours, expected)


@pytest.mark.parametrize("share", [1, 0.5])
def test_keys_and_values_in_fp8(share):
    qkv = torch.randn(12, 2, 3, 32) * 2.0 ** torch.randint(-12, 12, (12, 2, 3, 1))
    qkv[:5, 0, 2, 0] = torch.tensor([448.0, -449, 1e9, 0, 0]) * 2**7  # at the edges of scales, and past the last
    qkv[3, 0, 2], qkv[4, 0, 2] = 0, 1e-35
    positions, slots = torch.randint(100, (12,)).int(), torch.randperm(128)[:12].int()
    rotary = Rotary(rotary_table(100, 32, Rope(1e4, share), CPU), int(32 * share), None, None, 0.1)
    q, *unrounded = KERNELS.split_heads(qkv, positions, rotary)
    caches = [fp8_cache.empty((128, 2, 32), CPU).zero_() for _ in "kv"]
    assert_same_bits(KERNELS.split_heads_into(qkv, positions, rotary, *caches, slots), q)
    _, *trainers = KERNELS.split_heads(qkv, positions, rotary, as_fp8=True)
    for cache, x, rounded in zip(caches, unrounded, trainers, strict=True):
        assert_same_bits(fp8_cache.read(cache, slots, x.dtype), fp8_cache.rounded(x))
        assert_same_bits(rounded, fp8_cache.rounded(x))


@pytest.mark.parametrize(("normalize", "replayed"), [(True, False), (False, False), (True, True)])
def test_both_routers(normalize, replayed):
    given = torch.rand(4, 24).argsort(1)[:, :3].short() if replayed else None
    assert_as_the_reference(lambda backend, logits: backend.route(logits, 3, normalize, given), leaves((4, 24)))
    moe, bias = MoE(24, 3, 16, normalize, sigmoid=SigmoidRouter(4, 2, 2.5)), torch.randn(24) / 4
    assert_as_the_reference(lambda backend, logits: backend.route_by_sigmoid(logits, bias, moe, given), leaves((4, 24)))


def test_ties_go_to_the_lower_expert():
    logits = torch.tensor([[1.0, 3.0, 3.0, 2.0, 3.0], [-0.0, 0.0, -1.0, 0.0, -2.0]])
    assert KERNELS.route(logits, 4, normalize=True)[0].tolist() == [[1, 2, 4, 3], [0, 1, 3, 2]]


@pytest.mark.parametrize("tokens", [1, 300])
def test_grouping_by_expert(reference, tokens):
    chosen = torch.rand(tokens, 5).argsort(1)[:, :3]
    ours, expected = (backend.group_by_expert(chosen, 6) for backend in (KERNELS, reference))
    for name in ("offsets", "source", "expert", "rows"):
        assert_same_bits(getattr(ours, name), getattr(expected, name))


def test_swiglu_and_combine():
    row_scale, rows = torch.rand(6) + 0.5, torch.randperm(6).int().view(2, 3)
    assert_as_the_reference(lambda backend, x: [swiglu(backend, Scaled(x, row_scale))], leaves((6, 2 * 96)))
    assert_as_the_reference(
        lambda backend, x, probs, onto: [combine(backend, Scaled(x, row_scale), rows, probs, onto)],
        leaves((6, 96), (2, 3), (2, 96)),
    )


def test_scores_and_their_gradient():
    logits, tokens, temperature = 3 * torch.randn(3, 5003), torch.tensor([0, 4096, 5002]), torch.rand(3) + 0.5
    (wide,) = wide_copies(logits)
    scaled = wide / temperature[:, None]
    distribution = torch.distributions.Categorical(logits=scaled)
    expected = [distribution.log_prob(tokens), distribution.entropy(), scaled.logsumexp(1)]
    scores = KERNELS.score(logits, tokens, temperature)
    assert_close(torch.stack(scores), torch.stack(expected))
    upstream = torch.randn(2, 3)
    rows = ScoreGradients(tokens, temperature, scores.entropy, scores.log_norm, *upstream)
    (grad,) = torch.autograd.grad(expected[:2], wide, [*upstream.double()])
    assert_close(KERNELS.logit_gradient(logits, rows, torch.float32), grad)


def test_top_k_and_top_p():
    assert_truncates_by_definition(KERNELS, *awkward_rows(6001))
    assert_truncates_by_definition(KERNELS, torch.randn(1, 67), [(100, 1.0, True)])


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_sampling_follows_the_temperature(varied):
    """The draws are fixed by their seeds. Without the temperature, or without noise, the share is 0.75 or 1."""
    draws = 100
    logits = torch.tensor([[0.0, math.log(3)]]).repeat(draws, 1)
    counter = torch.arange(draws)
    seeds, positions = (counter, counter * 0) if varied == "seed" else (counter * 0, counter)
    tokens = KERNELS.sample(logits, torch.full((draws,), 0.5), seeds, positions)
    assert tokens.float().mean().item() == pytest.approx(0.9, abs=0.07)


def test_sampling_a_large_vocabulary():
    logits, counter, ones = torch.randn(8, 5001), torch.arange(8), torch.ones(8)
    logits[0, -1] = 5
    assert_same_bits(KERNELS.sample(logits, ones * 0, counter, counter), logits.argmax(1))
    tokens = KERNELS.sample(logits * 0, ones, counter, counter)
    assert len(set(tokens.tolist())) == 8 and tokens.min() < 2048 < tokens.max() < 5001
    assert_same_bits(KERNELS.sample(logits[5:7] * 0, ones[5:7], counter[5:7], counter[5:7]), tokens[5:7])
