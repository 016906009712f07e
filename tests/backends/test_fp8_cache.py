"""FP8 under powers of two, against hand-worked values and a search over all of E4M3."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.quant import fp8
from tests.helpers import assert_same_bits

E4M3 = [m / 512 for m in range(8)] + [(8 + m) * 2.0 ** (e - 10) for e in range(1, 16) for m in range(8)][:-1]


def by_search(row):
    scale = next((2.0**e for e in range(-100, 8) if max(map(abs, row)) <= 448 * 2.0**e), 128)
    codes = (min(range(127), key=lambda code: (abs(E4M3[code] - min(abs(x) / scale, 448)), code % 2)) for x in row)
    return [E4M3[code] * scale * (-1 if x < 0 else 1) for code, x in zip(codes, row, strict=True)]


def test_by_hand():
    x = torch.tensor([[448, 17, -0.3], [450, 17, 2**-9], [0, 0, 0], [1e6, 19 * 128, 1]])
    expected = [[448, 16, -0.3125], [448, 16, 0], [0, 0, 0], [57344, 20 * 128, 1]]
    assert fp8.by_powers_of_two(x).dequantize(torch.bfloat16).tolist() == expected


@given(st.lists(st.floats(-(2.0**20), 2.0**20, width=32), min_size=1, max_size=6))
def test_a_cache_gives_back_the_nearest_values_and_rounding_them_again_changes_nothing(row):
    x = torch.tensor([[row]]).bfloat16()
    cache, slot = fp8_cache.empty((2 * PAGE, 1, len(row)), x.device), torch.tensor([PAGE + 3])
    fp8_cache.write(cache, slot, x)
    stored = fp8_cache.read(cache, slot, x.dtype)
    assert stored.flatten().tolist() == by_search(x.flatten().tolist())
    assert_same_bits(fp8_cache.rounded(x), stored)
    assert_same_bits(fp8_cache.rounded(stored), stored)


def test_a_page_holds_its_own_tokens_and_no_others():
    x, slots = torch.randn(2 * PAGE, 3, 8).bfloat16(), torch.arange(2 * PAGE)
    cache = fp8_cache.empty(x.shape, x.device)
    fp8_cache.write(cache, slots, x)
    assert_same_bits(fp8_cache.read(cache.roll(PAGE, 0), slots, x.dtype), fp8_cache.rounded(x).roll(PAGE, 0))
