import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl import fake_quantize, quantize
from tests.helpers import assert_same_bits


def test_values_by_hand():
    x = torch.tensor([6.0, 2.4, -0.3, 0.2] + [0.0] * 12) * 448
    assert (fake_quantize(x) / 448)[:4].tolist() == [6, 2, -0.5, 0]


@given(st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from(["token", "tensor"]), st.integers(0, 3))
def test_it_has_the_values_of_quantize_in_the_inputs_shape_and_type(dtype, scale, rows):
    x = torch.randn(2, rows, 32).to(dtype).requires_grad_()
    expected = quantize(x, scale, four_over_six="mse", bound=256).dequantize(dtype).view(x.shape)
    assert_same_bits(fake_quantize(x, scale, four_over_six="mse", bound=256), expected)


def test_a_product_has_the_backward_of_its_dequantized_operands():
    x, weight = (torch.randn(rows, 32, requires_grad=True) for rows in (5, 7))
    grad = torch.randn(5, 7)
    (fake_quantize(x).mul_(1) @ fake_quantize(weight, "tensor").T).backward(grad)
    torch.testing.assert_close(x.grad, grad @ quantize(weight, "tensor").dequantize())
    torch.testing.assert_close(weight.grad, grad.T @ quantize(x).dequantize())


@pytest.mark.parametrize("scale", ["token", "tensor"])
def test_both_compile_into_one_graph_with_the_same_results(device, scale):
    def both(x):
        q = quantize(x, scale)
        return fake_quantize(x, scale), q.codes, q.scales, q.amax

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for rows in (3, 5):  # the second has a symbolic shape
        x = torch.randn(2, rows, 2048, dtype=torch.bfloat16, device=device, requires_grad=True)
        values, *parts = compiled(x)
        for actual, expected in zip((values, *parts), both(x), strict=True):
            assert_same_bits(actual, expected)
        grad = torch.randn_like(x)
        assert_same_bits(*torch.autograd.grad(values, x, grad), grad)


@pytest.mark.parametrize("scale", ["token", "tensor"])
def test_a_tracer_is_told_the_true_shapes(scale):
    def layouts(x):
        q = quantize(x, scale)
        return [(each.shape, each.stride(), each.dtype) for each in (fake_quantize(x), q.codes, q.scales, q.amax)]

    x = torch.randn(32, 3).T
    assert layouts(x.to("meta")) == layouts(x)
