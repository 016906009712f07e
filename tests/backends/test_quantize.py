import pytest
import torch

from nvfp4_rl.backends.operands import RowWeights, Scaled
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.fp8 import FP8Scheme
from nvfp4_rl.quant.input_profile import random_profile
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme, quantize
from tests.helpers import assert_near, assert_same_bits
from tests.quant.vectors import MANIFEST, VECTORS, quantize_options

SEARCH = NVFP4Scheme("mse", 256, search=True)
SCHEMES = [NVFP4Scheme(), NVFP4Scheme("mse", 256), NVFP4Scheme("mae", 448), SEARCH, FP8Scheme()]


def hard_rows(rows, width):
    """Rows from subnormal to nearly overflowing, with blocks of very different sizes, and zeros."""
    x = torch.randn(rows, width) * 2.0 ** torch.randint(-20, 1, (rows, width // 16)).repeat_interleave(16, 1)
    x[::2] = torch.randn(rows // 2, width)
    x[rows // 2 :] *= 2.0 ** torch.randint(-130, 125, (rows // 2, 1))
    x[0], x[1, :16] = 0.0, -0.0
    return x.bfloat16()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [m for m in MANIFEST["modes"] if not m["fast_error"]], ids=lambda m: m["name"])
def test_kernel_equals_transformer_engine(gpu, mode):
    for case in MANIFEST["cases"]:
        options = quantize_options(case["layout"], mode)
        if options["block"] == "1x16":
            scheme = NVFP4Scheme(options["four_over_six"], options["bound"])
            q = gpu.quantize(VECTORS[case["input"]].cuda(), scheme, 1 if options["scale"] == "tensor" else None)
            assert_same_bits(q.codes, VECTORS[f"{case['name']}.codes"][mode["index"]])
            assert_same_bits(q.scales.view(torch.uint8), VECTORS[f"{case['name']}.scales"][mode["index"]])
            assert_same_bits(q.amax, VECTORS[f"{case['name']}.amax"])


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("width", "runs"), [(2048, None), (768, None), (768, 64)])
def test_kernel_equals_the_reference(gpu, reference, scheme, width, runs):
    x = hard_rows(2048, width)
    on_gpu, on_cpu = gpu.quantize(x.cuda(), scheme, runs), reference.quantize(x, scheme, runs)
    for actual, expected in zip(formats.to_parts(on_gpu), formats.to_parts(on_cpu), strict=True):
        assert_same_bits(actual, expected)
    decoded, expected = gpu.dequantize(on_gpu, None, torch.bfloat16), on_cpu.dequantize(torch.bfloat16)
    assert_same_bits(decoded.nan_to_num(), expected.nan_to_num())  # block scale times amax may overflow


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "scheme"), [(192, 2048, SEARCH), (100, 768, SEARCH), (7, 16, NVFP4Scheme("mae", search=True))]
)
def test_the_weight_search_equals_the_reference(gpu, reference, rows, width, scheme):
    """The experts range from all zero and subnormal to huge. Half of them have blocks of very different sizes."""
    x = torch.randn(16, rows, width) * 2.0 ** torch.linspace(-145, 100, 16)[:, None, None]
    x[::2] *= 2.0 ** torch.randint(-20, 1, (8, rows, width // 16)).repeat_interleave(16, 2)
    x, profile = x.flatten(0, 1).bfloat16(), random_profile(16, width)
    on_gpu, on_cpu = gpu.quantize(x.cuda(), scheme, 16, profile.cuda()), reference.quantize(x, scheme, 16, profile)
    for part, expected in zip(formats.to_parts(on_gpu), formats.to_parts(on_cpu), strict=True):
        assert_same_bits(part, expected)


@pytest.mark.gpu
def test_plain_pytorch_gives_the_same_bytes_on_a_gpu():
    x = hard_rows(512, 256)
    on_gpu, on_cpu = (quantize(rows, NVFP4Scheme("mse", 256)) for rows in (x.cuda(), x))
    assert_same_bits(on_gpu.codes, on_cpu.codes)
    assert_same_bits(on_gpu.scales, on_cpu.scales)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_operand_times_row_scale_is_the_dequantized_row(backend, reference, device, scheme):
    x = torch.randn(5, 768).bfloat16()
    q = backend.quantize(x.to(device), scheme)
    source, expert = (torch.tensor(v, dtype=torch.int32, device=device) for v in ([4, 0, 4], [0, 1, 1]))
    values, row_scale = backend.gemm_operand(
        q, source, RowWeights(torch.tensor([1.0, 2.0], device=device), expert), x.dtype
    )
    on_cpu = reference.quantize(x, scheme)
    if backend.packs_operands and isinstance(scheme, NVFP4Scheme):
        codes, scales, _ = formats.to_parts(on_cpu)
        assert_same_bits(values, torch.cat([codes, scales], 1)[[4, 0, 4]])
        values = formats.unscaled(on_cpu)[[4, 0, 4]].to(x.dtype)
    expected = on_cpu.dequantize()[[4, 0, 4]]
    assert_near(values.cpu() * row_scale.cpu()[:, None], expected * torch.tensor([[1], [2], [2]]), 1e-6)
    assert_same_bits(backend.dequantize(q, source, x.dtype), expected.bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("width", [2048, 768, 128])
def test_the_samplers_fused_operands_are_the_trainers(gpu, scheme, width):
    def assert_same_operand(fused, x, source):
        expected = gpu.gemm_operand(gpu.quantize(x, scheme), source, weights, x.dtype)
        assert torch.equal(fused.values, expected.values)  # the sign of a 0 changes no sum
        assert_same_bits(fused.row_scale, expected.row_scale)

    source, expert = torch.randint(512, (2, 512), dtype=torch.int32, device="cuda")
    weights = RowWeights(torch.rand(512, device="cuda"), expert)
    x = hard_rows(512, width).cuda()
    assert_same_operand(gpu.quantized_operand(x, source, scheme, weights), x, source)
    for row_scale in (None, torch.rand(512, device="cuda")):
        gate_up = Scaled(4 * torch.randn(512, 2 * width, device="cuda").bfloat16(), row_scale)
        assert_same_operand(gpu.activated_operand(gate_up, scheme, weights), gpu.swiglu(gate_up), None)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(512, 768), (9, 12288)])
def test_the_operands_of_weights_alone(gpu, rows, width):
    check_unquantized_operands(gpu, rows, width)


def check_unquantized_operands(backend, rows, width):
    device = backend.device
    source, expert = torch.randint(rows, (2, rows), dtype=torch.int32, device=device)
    weights = RowWeights(torch.rand(rows, device=device), expert)
    x = torch.randn(rows, width, device=device).bfloat16()
    gate_up = Scaled(4 * torch.randn(rows, 2 * width, device=device).bfloat16(), torch.rand(rows, device=device))
    for fused, expected in [
        (backend.quantized_operand(x, source, None, weights), x[source]),
        (backend.activated_operand(gate_up, None, weights), backend.swiglu(gate_up)),
    ]:
        assert_same_bits(fused.values, expected)
        assert_same_bits(fused.row_scale, weights.outer_scale[expert])


def test_fp8_by_hand(backend, device):
    x = torch.tensor([[896.0, 34.0, -38.0, 0.001] + [0.0] * 12], device=device).bfloat16()
    q = backend.quantize(x, FP8Scheme())  # halved: 17 and 19 are ties, and 0.0005 is under half the least step
    assert q.codes.float()[0, :4].tolist() == [448, 16, -20, 0]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("bad", [float("nan"), -float("inf")])
@pytest.mark.parametrize("runs", [None, 2])
def test_non_finite_input_stays_non_finite(backend, device, scheme, bad, runs):
    x = torch.ones(2, 768, dtype=torch.bfloat16, device=device)
    x[1, 700] = bad
    finite = backend.dequantize(backend.quantize(x, scheme, runs), None, x.dtype).isfinite()
    assert finite[0].all()
    assert not finite[1].any()
