"""The GEMMs and the quantizers, in Triton's interpreter."""

import pytest
import torch

from nvfp4_rl.backends.gpu.blackwell import Blackwell
from nvfp4_rl.backends.gpu.portable import Portable
from nvfp4_rl.backends.operands import RowWeights, Scaled
from nvfp4_rl.backends.triton.block_scaled import block_scaled_matmul
from nvfp4_rl.backends.triton.combine import sum_pieces
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.input_profile import random_profile
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from tests.backends.interpreted import CPU, assert_close
from tests.backends.test_gemms import offsets_of
from tests.backends.test_quantize import check_unquantized_operands
from tests.helpers import assert_near, assert_same_bits

SCHEME = NVFP4Scheme("mse", 256)
SEARCH = NVFP4Scheme("mse", 256, search=True)
COUNTS = [3, 0, 131, 1]


def by_expert(x, weights):
    return torch.cat([rows.double() @ w.double().T for rows, w in zip(x.split(COUNTS), weights, strict=True)])


def with_uneven_blocks(rows, width):
    """Small blocks give subnormal block scales."""
    sizes = 2.0 ** torch.randint(-18, 1, (rows, width // 16)).repeat_interleave(16, 1)
    return (torch.randn(rows, width) * sizes).bfloat16().float()


@pytest.mark.parametrize(("outputs", "inputs"), [(192, 256), (64, 192)])
def test_the_native_gemm_equals_the_product_of_the_dequantized_operands(reference, outputs, inputs):
    backend = Blackwell(CPU)
    weights = reference.quantize(with_uneven_blocks(4 * outputs, inputs), SCHEME, runs=4)
    x = reference.quantize(with_uneven_blocks(9, inputs), SCHEME)
    packed = backend.packed_weights((4, outputs, inputs), SCHEME)
    packed.load(weights)
    source = torch.randint(9, (sum(COUNTS),), dtype=torch.int32)
    met = RowWeights(packed.outer_scale, torch.arange(4).repeat_interleave(torch.tensor(COUNTS)))
    rows, row_scale = backend.gemm_operand(x, source, met, torch.bfloat16)
    product = block_scaled_matmul(rows, **packed.operands, offsets=offsets_of(COUNTS, CPU), dtype=torch.float32)
    expected = by_expert(x.dequantize()[source], weights.dequantize().view(4, outputs, inputs))
    assert_near(product * row_scale[:, None], expected, 1e-6)


@pytest.mark.parametrize(("width", "scheme"), [(64, SCHEME), (192, SCHEME), (192, SEARCH), (3456, SCHEME)])
def test_the_samplers_packed_operand_is_the_trainers(reference, width, scheme):
    backend = Blackwell(CPU)
    source, expert = torch.randint(5, (2, 7), dtype=torch.int32)
    met = RowWeights(torch.rand(5), expert)
    x = with_uneven_blocks(5, width)
    gate_up = Scaled(torch.randn(7, 2 * width), torch.rand(7))
    for fused, rows, order in [
        (backend.quantized_operand(x, source, scheme, met), x, source),
        (backend.activated_operand(gate_up, scheme, met), backend.swiglu(gate_up), None),
    ]:
        expected = backend.gemm_operand(reference.quantize(rows, scheme), order, met, torch.bfloat16)
        assert_same_bits(fused.values, expected.values)
        assert_same_bits(fused.row_scale, expected.row_scale)


@pytest.mark.parametrize("width", [192, 3456])
def test_the_operands_of_weights_alone_are_not_packed(width):
    check_unquantized_operands(Blackwell(CPU), 7, width)


@pytest.mark.parametrize("scheme", [SCHEME, SEARCH, NVFP4Scheme("mae", 448, search=True)], ids=str)
def test_the_quantizer_gives_the_references_bytes(reference, scheme):
    x = with_uneven_blocks(6, 192)
    with_profile = [(2, random_profile(2, 192))] if scheme.search else []
    for options in [(), (2,), *with_profile]:
        ours, expected = (backend.quantize(x, scheme, *options) for backend in (Portable(CPU), reference))
        for part, expected_part in zip(formats.to_parts(ours), formats.to_parts(expected), strict=True):
            assert_same_bits(part, expected_part)


@pytest.mark.parametrize(("outputs", "inputs"), [(200, 72), (8, 128)])
def test_the_portable_grouped_gemms(outputs, inputs):
    weights = torch.randn(4, outputs, inputs).half()
    x, grad = (torch.randn(sum(COUNTS), width).half() for width in (inputs, outputs))
    offsets = offsets_of(COUNTS, CPU)
    for usual_rows in (1, 1000):  # each has its tile
        assert_near(Portable(CPU).grouped_matmul(x, weights, offsets, usual_rows), by_expert(x, weights), 1e-3)
    assert_near(Portable(CPU).grouped_input_gradient(grad, weights, offsets), by_expert(grad, weights.mT), 1e-3)


def test_the_dense_gemms():
    x, weights, onto = torch.randn(70, 2, 200) / 8, torch.randn(2, 40, 200), torch.randn(70, 40)
    expected = torch.einsum("thk,hnk->thn", x.double(), weights.double())
    assert_close(Portable(CPU).matmul_by_head(x, weights), expected)
    assert_close(Portable(CPU).matmul(x[:, 0], weights[0], torch.float32, onto), expected[:, 0] + onto)


def test_summing_pieces():
    pieces = torch.randn(4, 5, 300)
    assert_same_bits(sum_pieces(pieces), pieces[0] + pieces[1] + pieces[2] + pieces[3])


def test_the_grouped_weight_gradient():
    grad, x, total = torch.randn(sum(COUNTS), 128) / 8, torch.randn(sum(COUNTS), 256), torch.randn(4, 128, 256)
    parts = zip(grad.double().split(COUNTS), x.double().split(COUNTS), strict=True)
    expected = total + torch.stack([own.T @ rows for own, rows in parts])
    Portable(CPU).add_grouped_weight_gradient(total, grad, x, offsets_of(COUNTS, CPU))
    assert_close(total, expected)
