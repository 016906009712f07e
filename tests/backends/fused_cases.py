"""Inputs on which the fused quantizers must give the bytes and values of `quant/nvfp4.py`."""

import torch

from nvfp4_rl.quant import formats
from tests.helpers import assert_same_bits


def awkward_rows(rows, width, dtype):
    """Rows from below the type's subnormals to beyond its largest value, after rows with zeros, NaN and infinities."""
    most = {torch.float16: 28, torch.float64: 160}.get(dtype, 140)
    x = torch.randn(rows, width, dtype=torch.float64)
    x[1::2] *= 2.0 ** torch.randint(-20, 1, (rows // 2, width // 16)).repeat_interleave(16, 1)
    x[8:] *= 2.0 ** torch.linspace(-most, most, rows - 8, dtype=torch.float64)[:, None]
    x[0], x[1], x[2, ::3] = 0.0, -0.0, -0.0
    x[3, -1], x[4, 0], x[5, -2] = torch.nan, torch.inf, -torch.inf
    return x.to(dtype)


def parts_of(x):
    """Under one scale, a single NaN would hide all else."""
    return x, x[:2], x[:3], x[4:6], x[6:8], x[8:10]


def assert_same_values(actual, expected):
    """The sign of a zero counts, and that of a NaN does not."""
    assert_same_bits(actual.isnan(), expected.isnan())
    assert_same_bits(*(each.masked_fill(each.isnan(), 0).view(torch.uint8) for each in (actual, expected)))
    assert actual.dtype == expected.dtype


def assert_same_tensor(actual, expected):
    (codes, scales, amax), (their_codes, their_scales, their_amax) = map(formats.to_parts, (actual, expected))
    assert_same_bits(codes, their_codes)
    assert_same_bits(scales, their_scales.masked_fill(their_scales == 0xFF, 0x7F))  # a CPU's NaN may be negative
    assert_same_values(amax, their_amax)
    assert actual.bound == expected.bound
