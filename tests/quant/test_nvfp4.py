import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl import quantize
from nvfp4_rl.quant.minifloat import pack_e2m1, unpack_e2m1
from nvfp4_rl.quant.nvfp4 import unscaled
from tests.quant.vectors import MANIFEST, MODES, VECTORS, quantize_options

matrices = st.builds(
    lambda seed, rows, blocks, power: (
        torch.randn(rows, 16 * blocks, generator=torch.Generator().manual_seed(seed)) * 2.0**power
    ),
    st.integers(0, 2**31),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(-40, 40),
)
error_modes = st.sampled_from([None, "mse", "mae"])


@pytest.mark.parametrize("case", MANIFEST["cases"], ids=lambda case: case["name"])
def test_bytes_equal_transformer_engine(case):
    for mode in MANIFEST["modes"]:
        q = quantize(VECTORS[case["input"]], **quantize_options(case["layout"], mode))
        assert torch.equal(q.codes, VECTORS[f"{case['name']}.codes"][mode["index"]]), mode["name"]
        assert torch.equal(q.scales.view(torch.uint8), VECTORS[f"{case['name']}.scales"][mode["index"]])
        assert torch.equal(q.amax, VECTORS[f"{case['name']}.amax"])


@pytest.mark.parametrize("gemm", MANIFEST["gemms"], ids=lambda gemm: gemm["name"])
def test_dequantized_product_equals_transformer_engine(gemm):
    x, w = (
        quantize(
            VECTORS[f"{gemm['name']}.{side}"], **quantize_options(gemm[f"{side}_layout"], MODES[gemm[f"{side}_mode"]])
        )
        for side in "xw"
    )
    expected = VECTORS[f"{gemm['name']}.y_fp32"]
    assert (x.dequantize() @ w.dequantize().T - expected).norm() < 1e-6 * expected.norm()


def test_ties_go_to_the_even_code():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, float("inf"), -0.1, -0.0])
    codes = pack_e2m1(values)
    assert unpack_e2m1(codes).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 0, 0]
    assert codes[-1] == 0x08  # a small negative keeps its sign, negative zero does not


def test_four_over_six_takes_the_candidate_that_fits():
    x = torch.tensor([[4.0, 3.0] + [0.0] * 14])  # scaled to 6, the 3 falls at 4.5: between two codes
    assert quantize(x).dequantize()[0, 1].item() == pytest.approx(8 / 3)
    q = quantize(x, four_over_six="mse", bound=256)
    assert q.scales.float().item() == 384
    assert torch.equal(q.dequantize(), x)


@given(matrices, error_modes)
def test_a_token_does_not_depend_on_its_neighbours(x, four_over_six):
    together, alone = (quantize(rows, four_over_six=four_over_six) for rows in (x, x[-1]))
    assert torch.equal(together.dequantize()[-1:], alone.dequantize())


@given(matrices, error_modes)
def test_code_times_block_scale_is_exact_in_bf16(x, four_over_six):
    values = unscaled(quantize(x, four_over_six=four_over_six))
    assert torch.equal(values.bfloat16().float(), values)


@given(matrices)
def test_error_is_within_the_widest_step(x):
    blocks = x.unflatten(1, (-1, 16))
    error = (quantize(x).dequantize().view_as(blocks) - blocks).abs().amax(2)
    assert (error <= blocks.abs().amax(2) * (1 / 6) * (1 + 1 / 16) * 1.001).all()


def test_a_matrix_larger_than_one_piece_equals_its_rows():
    x = torch.randn(1100, 512)
    assert torch.equal(quantize(x).codes, torch.cat([quantize(rows).codes for rows in x.split(100)]))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("four_over_six", [None, "mse"])
def test_non_finite_input_stays_non_finite(bad, four_over_six):
    x = torch.ones(2, 32)
    x[0, 3] = bad
    per_token = quantize(x, four_over_six=four_over_six).dequantize().isfinite()
    assert not per_token[0].any()
    assert per_token[1].all()
    assert not quantize(x, scale="tensor", four_over_six=four_over_six).dequantize().isfinite().any()


@pytest.mark.parametrize("scale", ["token", "tensor"])
def test_no_rows(scale):
    assert quantize(torch.empty(0, 32), scale=scale).dequantize().shape == (0, 32)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 24), {}, "multiple of 16"),
        ((16, 16), {"block": "16x16"}, "scale='tensor'"),
        ((8, 16), {"block": "16x16", "scale": "tensor"}, "multiple of 16 rows"),
        ((4, 16), {"scale": "row"}, "'token', 'tensor'"),
        ((4, 16), {"bound": 256}, "only apply with four_over_six"),
    ],
)
def test_bad_arguments_name_the_cause(shape, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(shape), **options)
