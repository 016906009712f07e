"""The kernels of the public quantizers, in Triton's interpreter. These give the very bits."""

import pytest
import torch

from nvfp4_rl.backends.triton.quantize import fake_quantize, quantize_any_width
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme, quantize
from tests.backends.fused_cases import assert_same_tensor, assert_same_values, awkward_rows, parts_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of overflows and NaN


def assert_as_eager(x, scheme, per_token):
    expected = quantize(x, scheme, per_token)
    assert_same_tensor(quantize_any_width(x, scheme, per_token), expected)
    assert_same_values(fake_quantize(x, scheme, per_token), expected.dequantize(x.dtype))


@pytest.mark.parametrize(
    ("dtype", "scheme"),
    [
        (torch.float32, NVFP4Scheme()),
        (torch.float32, NVFP4Scheme("mse", 256)),
        (torch.float16, NVFP4Scheme("mae")),
        (torch.float64, NVFP4Scheme("mse", search=True)),
    ],
    ids=str,
)
def test_a_scale_for_each_token(dtype, scheme):
    assert_as_eager(awkward_rows(20, 48, dtype), scheme, per_token=True)


def test_one_scale():
    for x in parts_of(awkward_rows(10, 48, torch.float32)):
        assert_as_eager(x, NVFP4Scheme(), per_token=False)


@pytest.mark.parametrize("per_token", [True, False])
def test_a_transposed_matrix_whose_rows_need_several_programs(per_token):
    x = torch.randn(3 * 8208, 2) * torch.tensor([1.0, 100.0])
    assert_as_eager(x.T, NVFP4Scheme(), per_token)
