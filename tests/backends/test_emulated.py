"""Hopper's CUDA kernels in the emulator, against FP64."""

import pytest
import torch

from nvfp4_rl.backends.cuda import attention, few_rows
from nvfp4_rl.backends.cuda.few_rows import FewRowsTile
from nvfp4_rl.backends.operands import Softmax
from nvfp4_rl.backends.triton.attention import CHUNK
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.quant import formats, fp8
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from tests.backends.emulator import emulate
from tests.backends.interpreted_attention import SCALE, laid_out, textbook_log_sum, with_uneven_heads
from tests.backends.interpreted_gemms import with_uneven_blocks
from tests.backends.test_attention import in_fp8, textbook_of_each
from tests.backends.test_gemms import offsets_of
from tests.helpers import assert_same_bits

COUNTS = [3, 0, 19, 1, *[0] * 29, 9]  # more experts than a warp has lanes


@pytest.fixture(autouse=True)
def emulator(monkeypatch):
    emulate(monkeypatch)


def assert_rounded_from(actual, expected, slack=1e-5):
    """Element by element, so that one wrong row among many shows."""
    torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=slack * expected.abs().max().item())


def by_expert(x, weights):
    return torch.cat([rows.double() @ w.double().T for rows, w in zip(x.split(COUNTS), weights, strict=True)])


def as_humming_stores(q, experts):
    """The order that Humming's source gives. On a GPU, `test_gemms.py` has Humming itself lay the weights out."""
    rows, steps = len(q.codes) // experts, q.scales.shape[1]
    nibbles = torch.stack([q.codes & 15, q.codes >> 4], 2)
    # Expert, panel, strip, half of the strip, quad, step, half of the step, lane of the quad, one of a pair.
    nibbles = nibbles.view(experts, rows // 64, 4, 2, 8, steps, 2, 4, 2).permute(0, 5, 1, 4, 7, 2, 8, 3, 6)
    codes = (nibbles[..., 0] | nibbles[..., 1] << 4).reshape(experts, steps, -1).view(torch.int32)
    scales = q.scales.view(torch.uint8).view(experts, rows // 64, 8, 8, steps).permute(0, 4, 1, 3, 2).flatten(2)
    return codes, torch.nn.functional.pad(scales, (0, -rows % 128))


def test_one_matrix_with_a_ragged_edge_and_a_sum_to_add_to():
    x, weight, onto = (torch.randn(shape).bfloat16() for shape in [(21, 640), (1, 100, 640), (21, 100)])
    tile = FewRowsTile(rows=16, warps=3, strips=1, depth=256, blocks=4)
    product = few_rows.matmul(x, weight, None, tile, torch.float32)
    torch.testing.assert_close(product.double(), x.double() @ weight[0].double().T, rtol=1e-4, atol=1e-4)
    assert_same_bits(few_rows.matmul(x, weight, None, tile, torch.bfloat16, onto), onto + product.bfloat16())


@pytest.mark.parametrize(("rows", "warps", "strips", "inputs"), [(8, 3, 1, 192), (16, 4, 2, 512)])
def test_an_fp8_matrix_gives_the_bits_of_its_values(rows, warps, strips, inputs):
    x, onto = torch.randn(21, inputs).bfloat16(), torch.randn(21, 100).bfloat16()
    weight = fp8.by_powers_of_two(torch.randn(100, inputs) ** 5 * 2.0 ** torch.randint(-20, 4, (100, 1)))
    tile = FewRowsTile(rows, warps, strips, depth=256, blocks=1)
    expected = few_rows.matmul(x, weight.dequantize(x.dtype)[None], None, tile, x.dtype, onto)
    assert_same_bits(few_rows.fp8_matmul(x, weight, tile, x.dtype, onto), expected)


def test_bf16_experts():
    x, weights = torch.randn(sum(COUNTS), 192).bfloat16(), torch.randn(len(COUNTS), 72, 192).bfloat16()
    tile = FewRowsTile(rows=8, warps=2, strips=2, depth=128, blocks=4)
    product = few_rows.matmul(x, weights, offsets_of(COUNTS, "cpu"), tile)
    assert_rounded_from(product, by_expert(x, weights))


@pytest.mark.parametrize(("rows", "warps", "strips"), [(8, 4, 1), (16, 4, 2), (32, 2, 4)])
def test_nvfp4_experts(reference, rows, warps, strips):
    experts, outputs, inputs = len(COUNTS), 192, 384
    weights = with_uneven_blocks(experts * outputs, inputs)
    weights[5] *= 2**-40  # which gives scales of 0 to codes that are not
    q = reference.quantize(weights, NVFP4Scheme("mse", 256), experts)
    q.scales.view(torch.uint8)[7] %= 8  # a column that has only subnormal ones
    x = torch.randn(sum(COUNTS), inputs).bfloat16()
    tile = FewRowsTile(rows, warps, strips, depth=128, blocks=5)
    product = few_rows.packed_matmul(x, *as_humming_stores(q, experts), offsets_of(COUNTS, "cpu"), tile)
    expected = by_expert(x, formats.unscaled(q).view(experts, outputs, inputs))
    assert_rounded_from(product, expected, slack=1e-6)
    assert_rounded_from(product[:3, [5, 7]], expected[:3, [5, 7]])


def test_one_nvfp4_matrix_in_pieces(reference):
    pieces, outputs, inputs = 4, 64, 128
    q = reference.quantize(torch.randn(pieces * outputs, inputs), NVFP4Scheme(), 1)
    x = torch.randn(11, pieces, inputs).bfloat16()
    tile = FewRowsTile(rows=8, warps=4, strips=1, depth=256, blocks=1)
    products = few_rows.packed_matmul(x.flatten(1), *as_humming_stores(q, pieces), None, tile)
    expected = x.double().transpose(0, 1) @ formats.unscaled(q).double().view(pieces, outputs, inputs).mT
    assert_rounded_from(products, expected.flatten(0, 1))


def attention_case(queries, lengths, heads, groups, size, is_paged, sinks=None):
    q, (k, v) = torch.randn(sum(queries), heads, size).bfloat16(), torch.randn(2, sum(lengths), groups, size).bfloat16()
    cache, sequences = laid_out([k, v], queries, lengths, is_paged)
    expected = textbook_of_each(q.double(), k.double(), v.double(), queries, lengths, SCALE, None, sinks)
    return (
        (q, *cache, sequences, Softmax(SCALE, None, sinks)),
        expected,
        textbook_log_sum(q, k, queries, lengths, None, sinks),
    )


def test_attention_over_packed_sequences():
    lengths = [1, 2 * PAGE + 5, 7]
    arguments, expected, log_sum = attention_case(lengths, lengths, 6, 2, 64, is_paged=False)
    result = attention.attend(*arguments)
    assert_rounded_from(result.values, expected, slack=2**-9)
    torch.testing.assert_close(result.log_sum.double(), log_sum, rtol=1e-5, atol=1e-5)


def test_attention_by_chunks_has_the_bits_of_attention_in_one_walk():
    """First queries stand on each side of the edges of tiles and chunks, and one sequence has two tiles of rows."""
    queries = [1, 1, 2, 3, 1, 25, 1]
    lengths = [1, PAGE + 1, 2 * PAGE, 2 * PAGE + 1, CHUNK, CHUNK + 2, 2 * CHUNK + 70]
    arguments, expected, log_sum = attention_case(queries, lengths, 3, 1, 128, is_paged=True)
    result = attention.attend(*arguments)
    assert_rounded_from(result.values, expected, slack=2**-9)
    torch.testing.assert_close(result.log_sum.double(), log_sum, rtol=1e-5, atol=1e-5)
    assert_same_bits(attention.attend_by_chunks(*arguments), result.values)


def test_sinks_in_one_walk_and_by_chunks():
    sinks = torch.tensor([-4, 0, 3, 9]).bfloat16()
    arguments, expected, log_sum = attention_case([1, 3], [1, CHUNK + 2], 4, 2, 64, is_paged=True, sinks=sinks)
    result = attention.attend(*arguments)
    assert_rounded_from(result.values, expected, slack=2**-9)
    torch.testing.assert_close(result.log_sum.double(), log_sum, rtol=1e-5, atol=1e-5)
    assert_same_bits(attention.attend_by_chunks(*arguments), result.values)


@pytest.mark.parametrize(
    ("size", "most"),
    [(128, 4), (128, 40), *(pytest.param(*each, marks=pytest.mark.long) for each in [(128, 13), (64, 7), (64, 40)])],
)
def test_an_fp8_cache_gives_the_bits_of_its_values(size, most):
    """A sequence's `most` queries are rows for half a warp, for one, for two, or for more than a block has."""
    queries, lengths = [1, 3, most], [1, CHUNK + 2, 3 * PAGE + 5]
    q, (k, v) = torch.randn(4 + most, 4, size).bfloat16(), (with_uneven_heads(sum(lengths), 2, size) for _ in "kv")
    cache, sequences = laid_out([k, v], queries, lengths, is_paged=True)
    expected = attention.attend(q, *cache, sequences, Softmax(SCALE)).values
    arguments = q, *map(in_fp8, cache), sequences, Softmax(SCALE)
    assert_same_bits(attention.attend(*arguments).values, expected)
    assert_same_bits(attention.attend_by_chunks(*arguments), expected)


def test_decoding_with_more_sequences_than_a_warp_has_lanes():
    lengths = [CHUNK + 1, *range(1, 33), 2 * PAGE + 1]
    arguments, expected, _ = attention_case([1] * len(lengths), lengths, 2, 1, 64, is_paged=True)
    decoded = attention.attend_by_chunks(*arguments)
    assert_rounded_from(decoded, expected, slack=2**-9)
    assert_same_bits(decoded, attention.attend(*arguments).values)
