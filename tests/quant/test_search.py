"""The scale search, against one that tries every code of every candidate in FP64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl import fake_quantize, quantize
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.minifloat import next_e4m3
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme, NVFP4Tensor, encode_rows
from tests.quant.test_nvfp4 import matrices

SEARCH = NVFP4Scheme("mse", 256, search=True)
CODES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
SCALES = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def quantized(x, importance=None):
    amax = formats.amax_of_runs(x, 1)
    each_value = None if importance is None else importance.expand_as(x)
    return NVFP4Tensor(*encode_rows(x, amax.expand(len(x)), SEARCH, each_value), amax, SEARCH.bound)


def least_error(block, importance, unit):
    """`unit` is what a code of 1 stands for under a scale of 1."""
    errors = []
    for top_code in (6, 4):
        nearest = int((SCALES - block.abs().max() / top_code / unit).abs().argmin())
        for scale in SCALES[max(nearest - 1, 0) : nearest + 2]:
            distances = (block.abs()[:, None] - CODES * scale * unit).abs().amin(1)
            errors.append((importance * distances.square()).sum())
    return min(errors)


@given(matrices, st.booleans())
def test_each_block_gets_the_best_of_six_scales(x, weighted):
    importance = torch.rand(1, x.shape[1]) ** 4 if weighted else torch.ones(1, x.shape[1])
    errors = importance * (quantized(x, importance if weighted else None).dequantize().double() - x).square()
    unit = x.abs().max().double() / (6 * 256)
    blocks = (each.reshape(-1, 16) for each in (x.double(), importance.expand_as(x), errors))
    for block, by_column, error in zip(*blocks, strict=True):
        assert torch.isclose(error.sum(), least_error(block, by_column, unit), rtol=1e-4, atol=0)


def test_the_scale_serves_the_column_that_counts():
    """The first block makes the unit 1. The second's candidates are 15, 16, 18, 22, 24 and 26."""
    x = torch.zeros(1, 32)
    x[0, [0, 16, 17, 18]] = torch.tensor([1536.0, 96, 9, 13])
    for column, scale in [(16, 16), (17, 18), (18, 26)]:
        q = quantized(x, torch.eye(32)[[column]])
        assert q.scales.float()[0, 1] == scale
        assert q.dequantize()[0, column] == x[0, column]


def test_neighbours_stay_within_e4m3():
    scales = torch.tensor([0, 2.0**-9, 1, 448])
    assert next_e4m3(scales, 1).tolist() == [2.0**-9, 2.0**-8, 1.125, 448]
    assert next_e4m3(scales, -1).tolist() == [0, 0, 0.9375, 416]


@pytest.mark.parametrize("error", ["mse", "mae"])
@pytest.mark.parametrize(("scale", "block"), [("token", "1x16"), ("tensor", "1x16"), ("tensor", "16x16")])
def test_the_public_functions_search(scale, block, error):
    """The first block makes the unit 1. Four-over-six tries 16 and 24 for the second, and 26 fits it best."""
    x = torch.zeros(16, 32)
    x[:, 0] = 1536
    x[:, 16:] = torch.tensor([98, 78, 78, 52] + [13] * 12)
    method = {"scale": scale, "block": block, "four_over_six": error, "bound": 256}
    assert quantize(x, **method).scales.float()[0, 1] in (16, 24)
    assert quantize(x, **method, scale_search=True).scales.float()[0, 1] == 26
    assert fake_quantize(x, **method, scale_search=True)[0, 16:21].tolist() == [104, 78, 78, 52, 13]


def test_the_search_needs_four_over_six_and_takes_no_recipes_word():
    with pytest.raises(ValueError, match="only apply with four_over_six"):
        quantize(torch.ones(16), scale_search=True)
    with pytest.raises(ValueError, match="scale_search must be one of False, True"):
        quantize(torch.ones(16), four_over_six="mse", scale_search="none")
