import pytest
import torch

from nvfp4_rl import quantize
from nvfp4_rl.quant.minifloat import round_e2m1
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from nvfp4_rl.quant.pretraining import QuantizedBackward
from tests.helpers import assert_near

TILES = NVFP4Scheme(block_rows=16)


def test_stochastic_rounding_takes_a_neighbour_and_is_unbiased():
    rounded = round_e2m1(torch.tensor([0.1, 2.25, 5.5, 3.0]).repeat(20_000, 1), stochastic=True)
    assert [column.unique().tolist() for column in rounded.T] == [[0, 0.5], [2, 3], [4, 6], [3]]
    assert rounded.mean(0).tolist() == pytest.approx([0.1, 2.25, 5.5, 3.0], abs=0.02)


def test_the_input_gradient_uses_the_forwards_weights_and_a_quantized_gradient():
    grad, weight = torch.randn(5, 32), torch.randn(32, 48)
    expected = quantize(grad, "tensor").dequantize() @ quantize(weight, "tensor", "16x16").dequantize()
    assert_near(QuantizedBackward(TILES, False, False).input_gradient(grad, weight), expected, 1e-6)


def test_the_weight_gradient_quantizes_along_tokens():
    grad, x = torch.randn(32, 16), torch.randn(32, 48)
    expected = quantize(grad.T, "tensor").dequantize() @ quantize(x.T, "tensor").dequantize().T
    assert_near(QuantizedBackward(TILES, False, False).weight_gradient(grad, x), expected, 1e-6)


def test_the_rotation_cancels_in_the_product():
    grad, x = torch.randn(21, 32), torch.randn(21, 32)
    rotated, plain = (QuantizedBackward(TILES, hadamard, False).weight_gradient(grad, x) for hadamard in (True, False))
    assert_near(rotated, grad.T @ x, 0.2)
    assert (rotated - plain).norm() > 0.05 * plain.norm()
