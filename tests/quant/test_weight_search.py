"""The search for weights and its profile, against dense FP64 algebra and against the error of real products."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.quant import formats
from nvfp4_rl.quant.input_profile import PARTS, profile_of, random_profile, sketch
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from tests.helpers import assert_near, assert_same_bits

SEARCH = NVFP4Scheme("mse", 256, search=True)


def quantized(weights, profile=None, scheme=SEARCH):
    return formats.encode(
        weights, formats.amax_of_runs(weights, 1 if profile is None else len(profile)), scheme, profile
    )


def profile_for(inputs):
    return profile_of(sketch(inputs)[None] / len(inputs))


def correlated_inputs(rows, columns=256):
    """Half of their energy lies in four directions."""
    return torch.randn(rows, columns) + torch.randn(rows, 4) @ torch.randn(4, columns) / 2


def relative_error(inputs, weights, q):
    return (inputs @ (q.dequantize() - weights).T).square().sum() / (inputs @ weights.T).square().sum()


def test_it_cancels_most_of_the_error_in_the_directions_that_inputs_share():
    """The plain search is the yardstick. Were those directions free of error, half of its error would be left."""
    seen, unseen = correlated_inputs(2000).chunk(2)
    weights = torch.randn(128, 256)
    with_profile, blind = (relative_error(unseen, weights, quantized(weights, p)) for p in (profile_for(seen), None))
    assert 0.5 < with_profile / blind < 0.65


def test_inputs_unlike_those_measured_lose_little():
    weights, unlike = torch.randn(128, 256), torch.randn(1000, 256)
    seen = correlated_inputs(1000) * (torch.arange(256) % 7 > 0)  # some columns are silent
    four_over_six = quantized(weights, scheme=NVFP4Scheme("mse", 256))
    with_profile = quantized(weights, profile_for(seen))
    assert relative_error(unlike, weights, with_profile) < 1.3 * relative_error(unlike, weights, four_over_six)


def test_a_blocks_correction_is_its_part_of_the_cheapest_one():
    importance, spread, correction = profile_for(correlated_inputs(500, 64))[0].double().split(PARTS, 1)
    spread = spread.flatten(0, 1)
    cost = importance.flatten().diag() + spread @ spread.T
    for block in (1, 2, 3):
        done = 16 * block
        errors = torch.randn(done, 50, dtype=torch.float64)
        cheapest = torch.linalg.solve(cost[done:, done:], cost[done:, :done] @ errors)
        assert_near(correction[block].T @ spread[:done].T @ errors, cheapest[:16], 0.03)


def test_the_profile_has_the_inputs_mean_squares_and_their_strongest_direction():
    direction = torch.randn(256)
    inputs = (torch.randn(500, 256) * 0.1 + torch.randn(500, 1) * direction).double()
    importance, spread, _ = profile_for(inputs)[0].double().split(PARTS, 1)
    shared = spread.flatten(0, 1) @ spread.flatten(0, 1).T
    moments = inputs.T @ inputs / inputs.square().sum(0).mean()
    assert_near(importance.flatten() + shared.diag(), moments.diag() + 0.01, 0.01)
    assert_near(shared, 0.7 * moments, 0.02)


@given(st.integers(1, 40), st.sampled_from([16, 48, 256]), st.sampled_from([0.0, 1e-30, 1.0, 1e30]))
def test_any_inputs_give_a_usable_profile(rows, columns, size):
    weights = torch.randn(32, columns)
    profile = profile_for(size * torch.randn(rows, columns))
    assert profile.isfinite().all()
    assert (profile[:, :, 0] > 0).all()
    assert_near(quantized(weights, profile).dequantize(), weights, 0.2)


@pytest.mark.parametrize("rows", [24, 6000], ids=["together", "in-pieces"])
def test_an_expert_gets_the_same_bytes_alone_as_among_others(rows):
    weights, profile = torch.randn(3, rows, 48) * torch.tensor([1, 0.3, 7])[:, None, None], random_profile(3, 48)
    alone = [formats.to_parts(quantized(own, its[None])) for own, its in zip(weights, profile, strict=True)]
    together = formats.to_parts(quantized(weights.flatten(0, 1), profile))
    for part, expected in zip(together, zip(*alone, strict=True), strict=True):
        assert_same_bits(part, torch.cat(expected))
