"""The attention kernels in Triton's interpreter, against FP64. This checks their logic: only a GPU has their bits.

Their backward is FlashAttention's or cuDNN's, so what can be checked of it here is the log-sum that it is given.
"""

import pytest
import torch
from triton import cdiv

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.gpu import common
from nvfp4_rl.backends.gpu.hopper import Hopper
from nvfp4_rl.backends.gpu.portable import Portable
from nvfp4_rl.backends.operands import Softmax
from nvfp4_rl.backends.triton.attention import CHUNK, attend, attend_in_shares
from nvfp4_rl.families.mixers import PAGE
from tests.backends.interpreted import CPU, assert_close
from tests.backends.test_attention import in_fp8, sequences_of, textbook_of_each, textbook_scores

SIZE, RANK, SCALE = 32, 64, 0.2

# Queries, then keys. A sequence's first query stands on each side of the edges of pages and chunks.
PREFILL = [1, 2 * PAGE + 5, PAGE, 7], [1, 2 * PAGE + 5, PAGE, 7]
FEW_QUERIES = [3, 3, 3, 3, 2, 3], [PAGE, PAGE + 1, PAGE + 2, PAGE + 3, 2, CHUNK + 2]
MANY_QUERIES = [40, 1, 70], [CHUNK + 20, PAGE - 1, 3 * PAGE + 4]
DECODE = [1] * 7, [1, PAGE - 1, PAGE, PAGE + 1, CHUNK, CHUNK + 1, 2 * CHUNK + 70]


def laid_out(tensors, queries, lengths, is_paged):
    """Return keys and values in pages of any order, or end to end. Every slot that holds no token holds NaN."""
    if not is_paged:
        padded = [torch.cat([x, torch.full_like(x[:1], torch.nan)]) for x in tensors]
        return padded, sequences_of(queries, lengths, CPU)
    pages = torch.randperm(len(lengths) * cdiv(max(lengths), PAGE)).int().view(len(lengths), -1)
    slots_of_each = (pages[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
    slots = torch.cat([own[:length] for own, length in zip(slots_of_each, lengths, strict=True)])
    caches = [x.new_full((pages.numel() * PAGE, *x.shape[1:]), torch.nan).index_copy(0, slots, x) for x in tensors]
    return caches, sequences_of(queries, lengths, CPU, pages)


def with_uneven_heads(tokens, heads, size):
    """Return values that an FP8 cache holds exactly, whose scales differ from token to token and head to head."""
    return fp8_cache.rounded(
        (torch.randn(tokens, heads, size) * 2.0 ** torch.randint(-3, 2, (tokens, heads, 1))).bfloat16()
    )


def grouped_case(queries, lengths, heads, groups):
    q, (k, v) = torch.randn(sum(queries), heads, SIZE), torch.randn(2, sum(lengths), groups, SIZE)
    return q, k, v, textbook_of_each(q.double(), k.double(), v.double(), queries, lengths, SCALE)


def textbook_log_sum(q, k, queries, lengths, *window_and_sinks):
    parts = zip(q.double().split(queries), k.double().split(lengths), strict=True)
    return torch.cat([textbook_scores(*part, SCALE, *window_and_sinks).logsumexp(2) for part in parts], 1)


@pytest.mark.parametrize("is_paged", [False, True], ids=["unpaged", "paged"])
@pytest.mark.parametrize(
    ("case", "heads", "groups"),
    [(PREFILL, 6, 2), (FEW_QUERIES, 2, 1), (MANY_QUERIES, 3, 1), (([CHUNK + 30], [CHUNK + 30]), 1, 1)],
    ids=["prefill", "few queries", "many queries", "two chunks"],
)
def test_grouped_attention(case, heads, groups, is_paged):
    q, k, v, expected = grouped_case(*case, heads, groups)
    cache, sequences = laid_out([k, v], *case, is_paged)
    out, log_sum = attend(q, *cache, sequences, Softmax(SCALE))
    assert_close(out, expected)
    assert_close(log_sum, textbook_log_sum(q, k, *case))


@pytest.mark.parametrize(("window", "size"), [(None, 256), (PAGE + 1, SIZE), (30, SIZE)])
@pytest.mark.parametrize("case", [MANY_QUERIES, ([3, 2], [CHUNK + 2, 2])], ids=["many queries", "few queries"])
def test_sinks_with_windows_and_wide_heads(case, window, size):
    q, (k, v), sinks = torch.randn(sum(case[0]), 2, size) / 2, torch.randn(2, sum(case[1]), 1, size), 3 * torch.randn(2)
    expected = textbook_of_each(q.double(), k.double(), v.double(), *case, SCALE, window, sinks.double())
    cache, sequences = laid_out([k, v], *case, is_paged=True)
    softmax = Softmax(SCALE, window, sinks)
    out, log_sum = attend(q, *cache, sequences, softmax)
    assert_close(out, expected)
    assert_close(log_sum, textbook_log_sum(q, k, *case, window, sinks.double()))
    if sequences.most_queries < 4:
        assert_close(Portable(CPU).attention(q, *cache, sequences, softmax), expected)


@pytest.mark.parametrize(("window", "size"), [(None, SIZE), (30, 256)])
def test_an_fp8_cache_gives_the_bits_of_its_values(window, size):
    case = [40, 1, 3], [PAGE + 20, PAGE - 1, CHUNK + 2]
    q, (k, v) = torch.randn(44, 4, size), (with_uneven_heads(sum(case[1]), 2, size).float() for _ in "kv")
    cache, sequences = laid_out([k, v], *case, is_paged=True)
    out, _ = attend(q, *map(in_fp8, cache), sequences, Softmax(SCALE, window))
    assert torch.equal(out, attend(q, *cache, sequences, Softmax(SCALE, window))[0])


def test_decoding_with_a_program_for_each_chunk():
    q, k, v, expected = grouped_case(*DECODE, 2, 1)
    cache, sequences = laid_out([k, v], *DECODE, is_paged=True)
    assert_close(Hopper(CPU).attention(q, *cache, sequences, Softmax(SCALE)), expected)


def test_decoding_with_more_chunks_than_programs():
    case = [1, 1], [2 * CHUNK + 1, PAGE + 1]
    q, k, v, expected = grouped_case(*case, 4, 2)
    cache, sequences = laid_out([k, v], *case, is_paged=True)
    assert_close(attend_in_shares(q, *cache, sequences, Softmax(SCALE), shares=2), expected)


def test_a_back_end_attends_with_several_queries_for_each_long_paged_sequence():
    case = [2, 4], [CHUNK + 1, 9]
    q, k, v, expected = grouped_case(*case, 2, 1)
    cache, sequences = laid_out([k, v], *case, is_paged=True)
    assert_close(Portable(CPU).attention(q, *cache, sequences, Softmax(SCALE)), expected)


@pytest.mark.parametrize(
    ("kind", "is_paged"), [(Portable, False), (Hopper, True)], ids=["portable, unpaged", "hopper, paged"]
)
def test_latent_attention(monkeypatch, kind, is_paged):
    queries, lengths = case = [3, 3, 1, 3], [3, PAGE + 1, 30, 2 * PAGE + 1]
    heads = 3
    monkeypatch.setattr(common, "LATENT_SCORE_BYTES", 4 * heads * 4 * PAGE * 4)  # FP32 scores of four queries
    q, latents = torch.randn(sum(queries), heads, RANK + 16), torch.randn(sum(lengths), RANK + 16)
    (cache,), sequences = laid_out([latents], *case, is_paged)
    result = kind(CPU).latent_attention(q, cache, RANK, sequences, SCALE)
    k = latents[:, None].double()
    assert_close(result.values, textbook_of_each(q.double(), k, k[..., :RANK], *case, SCALE))
    if not is_paged:
        assert_close(result.log_sum, textbook_log_sum(q, k, *case))
