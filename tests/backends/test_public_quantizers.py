"""On a GPU, `nvfp4_rl.quantize` and `fake_quantize` are kernels. Their definition is `quant/nvfp4.py`."""

import pytest
import torch

from nvfp4_rl import fake_quantize, quantize
from nvfp4_rl.quant import nvfp4
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from tests.backends.fused_cases import assert_same_tensor, assert_same_values, awkward_rows, parts_of

pytestmark = pytest.mark.gpu

PLAIN, METHOD = NVFP4Scheme(), NVFP4Scheme("mse", 256)


def assert_as_eager(x, scheme, scale="token"):
    block = "1x16" if scheme.block_rows == 1 else "16x16"
    options = scale, block, scheme.four_over_six, scheme.bound, scheme.fast_error, scheme.search
    expected = nvfp4.quantize(x.reshape(-1, x.shape[-1]), scheme, scale == "token")
    assert_same_tensor(quantize(x, *options), expected)
    assert_same_values(fake_quantize(x, *options), expected.dequantize(x.dtype).view(x.shape))


@pytest.mark.parametrize(
    ("dtype", "scheme", "width"),
    [
        (torch.bfloat16, PLAIN, 2048),
        (torch.bfloat16, METHOD, 2048),
        (torch.float16, NVFP4Scheme("mae"), 768),
        (torch.float32, METHOD, 768),
        (torch.float64, NVFP4Scheme("mse", search=True), 16),
    ],
    ids=str,
)
def test_a_scale_for_each_token(dtype, scheme, width):
    assert_as_eager(awkward_rows(512, width, dtype).cuda(), scheme)


@pytest.mark.parametrize("scheme", [PLAIN, METHOD], ids=str)
def test_one_scale(scheme):
    for x in parts_of(awkward_rows(32, 2048, torch.bfloat16).cuda()):
        assert_as_eager(x, scheme, "tensor")


def test_any_layout():
    x = torch.randn(2049, 2048, dtype=torch.bfloat16, device="cuda")
    misaligned = x.flatten()[1 : 1 + 4 * 2048].view(4, 2048)
    for view in (x[:2048].T, x[::2], x[:1].expand(3, 2, -1), x[0], x[:0], misaligned):
        assert_as_eager(view, PLAIN)


def test_rows_too_wide_for_one_program():
    assert_as_eager(awkward_rows(12, 151936, torch.bfloat16).cuda(), METHOD)


@pytest.mark.parametrize("scheme", [NVFP4Scheme("mse", fast_error=True), NVFP4Scheme(block_rows=16)], ids=str)
def test_options_without_a_kernel(scheme):
    assert_as_eager(torch.randn(32, 64, device="cuda"), scheme, "tensor")


@pytest.mark.parametrize("scale", ["token", "tensor"])
def test_more_values_than_32_bits_count(scale):
    x = torch.randn((1 << 20) + 16, 2048, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 100  # so that the last rows alone have the same scale
    expected = nvfp4.quantize(x[-32:], PLAIN, scale == "token")
    q = quantize(x, scale)
    assert_same_tensor(nvfp4.NVFP4Tensor(q.codes[-32:], q.scales[-32:], q.amax[-32:], q.bound), expected)
    assert_same_values(fake_quantize(x, scale)[-32:], expected.dequantize(x.dtype))


def test_on_the_last_gpu_while_the_first_is_current():
    with torch.cuda.device(0):
        assert_as_eager(torch.randn(4, 2048, dtype=torch.bfloat16, device=torch.cuda.device_count() - 1), PLAIN)


def test_a_gpu_before_ampere_runs_no_kernel(monkeypatch):
    x = torch.randn(4, 64, device="cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr("nvfp4_rl.quantizers.kernels", None)
    assert_as_eager(x, METHOD)


def test_fake_quantize_allocates_only_its_result():
    x = torch.randn(512, 2048, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    fake_quantize(x, four_over_six="mse", bound=256)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
