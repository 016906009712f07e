import pytest
import torch

from nvfp4_rl.backends.differentiable import linear
from nvfp4_rl.backends.gpu.hopper import Hopper
from nvfp4_rl.backends.operands import RowWeights
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.fp8 import FP8Scheme
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from tests.helpers import assert_near, assert_same_bits, assert_same_function, randn, wide_copies
from tests.quant.vectors import MODES, VECTORS


def offsets_of(counts, device):
    return torch.tensor([0, *counts], device=device).cumsum(0).int()


@pytest.mark.parametrize("exact", [True, False])
def test_linear(backend, device, exact):
    x, weight = randn(37, 96, device=device), randn(259, 96, device=device)
    wide_x, wide_weight = wide_copies(x, weight)
    assert_same_function(
        [linear(backend if exact else backend.fastest, x, weight)],
        [x, weight],
        [wide_x @ wide_weight.T],
        [wide_x, wide_weight],
    )


def test_a_product_is_rounded_before_it_is_added(backend, device):
    x, weight, onto = (randn(*shape, device=device) for shape in [(37, 96), (259, 96), (37, 259)])
    wide = wide_copies(x, weight, onto)
    total = linear(backend, x, weight, onto=onto)
    assert_same_bits(total, onto + linear(backend, x, weight))
    assert_same_function([total], [x, weight, onto], [wide[2] + wide[0] @ wide[1].T], wide)


@pytest.mark.parametrize(("outputs", "dtype"), [(5120, torch.bfloat16), (128, torch.float32)])
def test_matmul_is_batch_invariant(backend, device, outputs, dtype):
    rows, depth = (4096, 2048) if device.type == "cuda" else (200, 256)
    x, weight = randn(rows, depth, device=device).detach(), randn(outputs, depth, device=device).detach()
    whole = backend.matmul(x, weight, dtype)
    for count in (1, 8, 9, 17, 32, 33, 64, 128, 130, 500):
        assert_same_bits(backend.matmul(x[-count:], weight, dtype), whole[-count:])


@pytest.mark.parametrize("counts", [[5, 0, 131, 1], [0, 17, 2, 0]], ids=str)
def test_grouped_gemms_with_an_idle_expert(backend, device, counts):
    shapes = [(sum(counts), 128), (4, 192, 128), (sum(counts), 192)]
    x, weights, grad = (randn(*shape, device=device).detach() for shape in shapes)
    wide_x, wide_weights = wide_copies(x, weights)
    expected = torch.cat([rows @ w.T for rows, w in zip(wide_x.split(counts), wide_weights, strict=True)])
    expected.backward(grad.cpu().double())

    offsets, total = offsets_of(counts, device), torch.ones(weights.shape, device=device)
    backend.add_grouped_weight_gradient(total, grad, x, offsets)
    assert_near(backend.grouped_matmul(x, weights, offsets), expected)
    assert_near(backend.grouped_input_gradient(grad, weights, offsets), wide_x.grad)
    assert_near(total, wide_weights.grad + 1, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 1536, 2048), (16, 2048, 768), (1, 512, 128), (4, 128, 200)], ids=str)
def test_all_kernels_and_tiles_for_bf16_experts_give_the_same_bits(gpu, shape):
    """Full mantissas, since sums of 4-bit values are often exact in any order."""
    experts, _, inputs = shape
    device = gpu.device
    weights, x = randn(*shape, device=device).detach(), randn(experts, 300, inputs, device=device).detach()
    whole = gpu.grouped_matmul(x.flatten(0, 1), weights, offsets_of([300] * experts, device)).view(experts, 300, -1)
    for count in (1, 2, 3, 8, 9, 16, 17, 32, 33):
        rows, offsets = x[:, :count].flatten(0, 1).contiguous(), offsets_of([count] * experts, device)
        assert_same_bits(gpu.grouped_matmul(rows, weights, offsets), whole[:, :count].flatten(0, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [NVFP4Scheme("mse", 256), FP8Scheme()], ids=str)
@pytest.mark.parametrize(
    "shape", [(16, 1536, 2048), (16, 2048, 768), (4, 128, 128), (4, 128, 192), (1, 576, 1536), (1, 4096, 1024)], ids=str
)
def test_packed_and_decoded_weights_give_the_same_bits_in_any_batch(gpu, scheme, shape):
    experts, outputs, inputs = shape
    device = gpu.device
    # Small blocks give subnormal block scales, which 4-bit kernels have been known to lose.
    sizes = 2.0 ** torch.randint(-18, 1, (experts * outputs, inputs // 16), device=device).repeat_interleave(16, 1)
    q = gpu.quantize((torch.randn(sizes.shape, device=device) * sizes).bfloat16(), scheme, experts)
    packed = gpu.packed_weights(shape, scheme)
    packed.load(q)
    decoded = formats.unscaled(q).bfloat16().view(shape)
    x = gpu.quantize(torch.randn(experts * 600, inputs, device=device), scheme)
    met = RowWeights(packed.outer_scale, torch.zeros(experts * 600, dtype=torch.int32, device=device))
    operand = gpu.gemm_operand(x, None, met, torch.bfloat16).values

    def first(rows, count):
        return rows.unflatten(0, (experts, 600))[:, :count].flatten(0, 1).contiguous()

    every = offsets_of([600] * experts, device)
    whole = packed(operand, every)
    of_decoded = gpu.grouped_matmul(formats.unscaled(x), decoded, every)
    if isinstance(gpu, Hopper):  # elsewhere they may be different instructions, and no job mixes the two
        assert_same_bits(whole, of_decoded)
    assert_near(whole, of_decoded, 2**-9)
    for count in (1, 4, 5, 10, 11, 32, 33, 100, 129):
        offsets = offsets_of([count] * experts, device)
        assert_same_bits(packed(first(operand, count), offsets), first(whole, count))
        rows = first(formats.unscaled(x), count)
        assert_same_bits(gpu.grouped_matmul(rows, decoded, offsets), first(of_decoded, count))


@pytest.mark.parametrize("scheme", [NVFP4Scheme("mse", 256), FP8Scheme()], ids=str)
@pytest.mark.parametrize("shape", [(4, 1536, 2048), (4, 2048, 768), (1, 576, 1536), (1, 320, 4352)], ids=str)
def test_packed_weights_take_unquantized_rows_in_any_batch(backend, device, scheme, shape):
    """Their full mantissas show any change in the order of a sum."""
    experts, outputs, inputs = shape
    most = 600 if device.type == "cuda" else 20
    q = backend.quantize(randn(experts * outputs, inputs, device=device).detach(), scheme, experts)
    packed = backend.packed_weights(shape, scheme, bf16_inputs=True, is_dense=experts == 1)
    packed.load(q)
    x = randn(experts, most, inputs, device=device).detach()

    def product(count):
        rows = x[:, :count].flatten(0, 1).contiguous()
        return packed(rows, offsets_of([count] * experts, device)).view(experts, count, outputs)

    whole = product(most)
    assert_near(whole * packed.outer_scale[:, None, None], x.float() @ q.dequantize().view(shape).mT, 2**-8)
    for count in (1, 4, 5, 8, 9, 16, 17, most // 18, most // 6, most // 4):
        assert_same_bits(product(count), whole[:, :count])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(128, 1536, 2048), (128, 2048, 768)], ids=str)
def test_unevenly_routed_rows_keep_their_bits_in_any_batch(gpu, shape):
    """Most experts are idle, and the first has more rows than a tile."""
    experts, outputs, inputs = shape
    packed = gpu.packed_weights(shape, NVFP4Scheme(), bf16_inputs=True)
    packed.load(gpu.quantize(randn(experts * outputs, inputs, device=gpu.device).detach(), NVFP4Scheme(), experts))
    x = randn(8192, inputs, device=gpu.device).detach()
    chosen = (torch.rand(8192, 1, device=gpu.device) ** 4 * experts).long()

    def product(count):
        layout = gpu.group_by_expert(chosen[:count], experts)
        return packed(x[layout.source], layout.offsets)[layout.rows[:, 0]]

    whole = product(len(x))
    for count in (1, 8, 16, 40, 48, 512, 513, 1280, 1281, 4096, 4097):
        assert_same_bits(product(count), whole[:count])


@pytest.mark.parametrize(("name", "x_mode", "w_mode"), [("gemm0", "off", "off"), ("gemm1", "mse256", "mse256")])
def test_expert_gemm_equals_transformer_engine(backend, device, name, x_mode, w_mode):
    def padded_and_quantized(side, mode, runs):
        matrix, error = VECTORS[f"{name}.{side}"], MODES[mode]["four_over_six"]
        matrix = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % 128, 0, -len(matrix) % 128))
        scheme = NVFP4Scheme(error and error.lower(), MODES[mode]["e4m3_max"])
        return backend.quantize(matrix.to(device), scheme, runs), scheme

    (x, _), (w, scheme) = padded_and_quantized("x", x_mode, None), padded_and_quantized("w", w_mode, 1)
    packed = backend.packed_weights((1, len(w.codes), formats.width(w)), scheme)
    packed.load(w)
    expert = torch.zeros(len(x.codes), dtype=torch.int32, device=device)
    values, row_scale = backend.gemm_operand(x, None, RowWeights(packed.outer_scale, expert), torch.bfloat16)
    product = packed(values, offsets_of([len(values)], device)) * row_scale[:, None]
    expected = VECTORS[f"{name}.y_fp32"]
    assert_near(product[: len(expected), : expected.shape[1]], expected, 2**-8)
