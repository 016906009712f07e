from itertools import accumulate

import pytest
import torch

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.gpu import attention_backward
from nvfp4_rl.backends.operands import Rotary, Sequences, Softmax, rotary_table
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.backends.triton.attention import CHUNK
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.spec import Rope
from tests.helpers import assert_near, assert_same_bits, assert_same_function, randn, wide_copies

HEADS = pytest.mark.parametrize(("heads", "groups", "size"), [(32, 4, 128), (4, 2, 32), (6, 2, 64), (16, 2, 256)])
WINDOWS = pytest.mark.parametrize(("window", "has_sinks"), [(None, True), (7, False), (128, True), (600, False)])
FEWER_QUERIES = pytest.mark.parametrize(
    ("queries", "lengths"),
    [([3, 70, 1, 20, 66], [PAGE + 1, 70, 2 * PAGE, CHUNK + 9, 200]), ([1, 1, 1], [CHUNK + 1, 1, PAGE])],
    ids=["several", "one each"],
)


def sequences_of(queries, lengths, device, pages=None):
    query_starts, key_starts, key_lengths = (
        torch.tensor(values, dtype=torch.int32, device=device)
        for values in ([0, *accumulate(queries)], [0, *accumulate(lengths)], lengths)
    )
    if pages is None:
        return Sequences(query_starts, key_lengths, queries, key_starts=key_starts, keys=lengths)
    return Sequences(query_starts, key_lengths, queries, pages)


def last_rows(queries, lengths):
    """Return where the queries are among the tokens of sequences that lie end to end."""
    return torch.cat([torch.arange(end - count, end) for end, count in zip(accumulate(lengths), queries, strict=True)])


def textbook_scores(q, k, scale, window=None, sinks=None):
    """The queries are the last tokens, and any sinks the last column."""
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = scores.masked_fill((age < 0) | (age >= (window or len(k))), -torch.inf)
    return scores if sinks is None else torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)


def textbook_attention(q, k, v, *softmax):
    weights = textbook_scores(q, k, *softmax).softmax(2)[..., : len(k)]
    return torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(q.shape[1] // v.shape[1], 1))


def textbook_of_each(q, k, v, queries, lengths, *softmax):
    parts = zip(q.split(queries), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([textbook_attention(*part, *softmax) for part in parts])


@HEADS
def test_packed_attention_and_its_gradients(backend, device, heads, groups, size):
    check_against_the_textbook(backend, [1, 150, 64, 7], heads, groups, size)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1100, 3], [2048], [2100], [1, 4000, 2560]], ids=str)
@pytest.mark.parametrize(("heads", "groups", "size"), [(8, 1, 128), (2, 2, 64), (4, 2, 32)])
def test_long_sequences_and_both_kinds_of_backward(gpu, lengths, heads, groups, size):
    check_against_the_textbook(gpu, lengths, heads, groups, size)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1100, 3], [2048], [2100], [2112], [1, 4000, 2560]], ids=str)
def test_both_kinds_of_backward_with_scores_far_below_zero(gpu, lengths):
    """Real models have rows whose log-sum is so low that the exponential of its negative overflows FP32."""
    check_against_the_textbook(gpu, lengths, 8, 1, 128, shift=-120)


@pytest.mark.gpu
def test_the_gradients_of_the_last_queries_at_128k_tokens(gpu):
    length, last, heads, groups, size = (1 << 17) - 1, 8, 32, 4, 128
    q, k, v = (randn(length, count, size, device="cuda", scale=2) for count in (heads, groups, groups))
    grad = torch.randn(last, heads, size).bfloat16()
    attended = gpu.attention(q, k, v, sequences_of([length], [length], q.device), Softmax(size**-0.5))
    attended[-last:].backward(grad.to(q.device))
    assert not q.grad[:-last].any()
    for group, own in enumerate(torch.arange(heads).chunk(groups)):  # one at a time, to spare the host's memory
        places = [(q, slice(-last, None), own), (k, slice(None), [group]), (v, slice(None), [group])]
        copies = [x[rows, columns].detach().cpu().float().requires_grad_() for x, rows, columns in places]
        textbook_attention(*copies, size**-0.5).backward(grad[:, own].float())
        for (x, rows, columns), copy in zip(places, copies, strict=True):
            assert_near(x.grad[rows, columns], copy.grad, 0.03)


@HEADS
@FEWER_QUERIES
def test_fewer_queries_than_keys_and_their_gradients(backend, queries, lengths, heads, groups, size):
    check_against_the_textbook(backend, lengths, heads, groups, size, queries=queries)


@pytest.mark.gpu
def test_fewer_queries_than_keys_in_a_sequence_that_is_long_enough_for_cudnn(gpu):
    check_against_the_textbook(gpu, [2600], 8, 1, 128, queries=[2100])


@HEADS
@FEWER_QUERIES
def test_fewer_queries_than_keys_keep_their_bits(backend, device, queries, lengths, heads, groups, size):
    q, k, v = (randn(sum(lengths), count, size, device=device, scale=2) for count in (heads, groups, groups))
    whole = backend.attention(q, k, v, sequences_of(lengths, lengths, device), Softmax(size**-0.5))
    rows = last_rows(queries, lengths)
    assert_same_bits(
        backend.attention(q[rows], k, v, sequences_of(queries, lengths, device), Softmax(size**-0.5)), whole[rows]
    )


@WINDOWS
def test_windows_and_sinks_and_their_gradients(backend, window, has_sinks):
    check_against_the_textbook(
        backend, [1, 150, 700], 8, 2, 64, queries=[1, 150, 90], window=window, has_sinks=has_sinks
    )


@pytest.mark.gpu
@WINDOWS
def test_windows_and_sinks_in_a_sequence_that_is_long_enough_for_cudnn(gpu, window, has_sinks):
    check_against_the_textbook(gpu, [2100], 8, 1, 64, window=window, has_sinks=has_sinks)


def test_the_reference_with_scores_far_below_zero(reference):
    check_against_the_textbook(reference, [150, 3], 8, 1, 128, shift=-120)


def test_cudnn_gets_only_whole_tiles():
    assert attention_backward._CUDNN_BUCKET % 128 == 0


def check_against_the_textbook(
    backend, lengths, heads, groups, size, shift=0, queries=None, window=None, has_sinks=False
):
    device, queries = backend.device, queries or lengths
    shapes = [(sum(queries), heads), (sum(lengths), groups), (sum(lengths), groups)]
    qkv = [randn(*shape, size, device=device) for shape in shapes]
    if shift:  # a small column of the keys, or it would magnify the rounding in the queries' gradient
        qkv[0].data[..., 0] = shift * size**0.5
        qkv[1].data[..., 0] = 1
    sinks = [randn(heads, device=device, scale=3)] if has_sinks else []
    wide = wide_copies(*qkv, *sinks)
    expected = textbook_of_each(*wide[:3], queries, lengths, size**-0.5, window, *wide[3:])
    actual = backend.attention(*qkv, sequences_of(queries, lengths, device), Softmax(size**-0.5, window, *sinks))
    assert_same_function([actual], qkv + sinks, [expected], wide)


@HEADS
def test_decode_and_prefill_equal_the_packed_forward(backend, heads, groups, size):
    check_every_way_through_a_cache(backend, heads, groups, size, Softmax(size**-0.5))


@WINDOWS
def test_decode_and_prefill_equal_the_packed_forward_with_windows_and_sinks(backend, device, window, has_sinks):
    sinks = randn(16, device=device, scale=9) if has_sinks else None
    check_every_way_through_a_cache(backend, 16, 2, 64, Softmax(0.125, window, sinks))


@pytest.mark.gpu
@HEADS
def test_decode_and_prefill_equal_the_packed_forward_through_an_fp8_cache(gpu, heads, groups, size):
    check_every_way_through_a_cache(gpu, heads, groups, size, Softmax(size**-0.5), as_fp8=True)


def in_fp8(cache):
    """The slots that hold no token get the largest codes, under a scale of NaN."""
    stored = fp8_cache.empty(cache.shape, cache.device).fill_(0xFF)
    slots = cache[:, 0, 0].isfinite().nonzero()[:, 0]
    fp8_cache.write(stored, slots, cache[slots])
    return stored


@torch.no_grad()
def check_every_way_through_a_cache(backend, heads, groups, size, softmax, as_fp8=False):
    device = backend.device
    length = 3 * PAGE if isinstance(backend, Reference) else 66 * PAGE
    q, k, v = (randn(5 + length, count, size, device=device, scale=2) for count in (heads, groups, groups))
    if as_fp8:  # with scales that differ from token to token
        k, v = (fp8_cache.rounded(x * 2 ** torch.randint_like(x[..., :1], -4, 2)) for x in (k, v))
    expected = backend.attention(q, k, v, sequences_of([5, length], [5, length], device), softmax)[5:]

    pages = torch.randperm(length // PAGE, device=device)
    cache = [x[5:].unflatten(0, (-1, PAGE))[pages.argsort()].flatten(0, 1) for x in (k, v)]
    if as_fp8:
        cache = [in_fp8(x) for x in cache]
    short = [1, 2, PAGE, PAGE + 1, 2 * PAGE - 1, length - 9, length]
    cases = [([1] * 7, short), ([1, 2, 3, 40, 100, 17, length], short)]
    if length > 2 * CHUNK:
        edges = [CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 2 * CHUNK + 1, length]
        cases += [([1] * 6 * copies, edges * copies) for copies in (1, 3, 8, 50)]  # ever fewer programs for each
        cases += [([count] * 6, edges) for count in (2, 4, 8, 9, 16, 17, 300)]
    for queries, ends in cases:
        rows = torch.cat([torch.arange(end - count, end) for end, count in zip(ends, queries, strict=True)])
        sequences = sequences_of(queries, ends, device, pages.int().repeat(len(ends), 1))
        assert_same_bits(backend.attention(q[5:][rows], *cache, sequences, softmax), expected[rows])
        if isinstance(backend, Reference):  # a GPU has no other attention
            assert_near(backend.fastest.attention(q[5:][rows], *cache, sequences, softmax), expected[rows])


@HEADS
@pytest.mark.parametrize(
    ("normed", "share", "offset"), [(True, 1, 0), (False, 1, 0), (True, 0.5, 0), (True, 0.25, 1.0)]
)
def test_qk_norm_and_rotation(backend, device, heads, groups, size, normed, share, offset):
    span = int(size * share)
    qkv = randn(19, groups, heads // groups + 2, size, device=device)
    norms = [randn(size, device=device) for _ in range(2 * normed)]
    positions = torch.randint(0, 5000, (19,), dtype=torch.int32)
    wide, *wide_norms = wide_copies(qkv, *norms)

    def rotated(x, norm):
        x = x * x.square().mean(2, keepdim=True).add(1e-6).rsqrt() * (wide_norms[norm] + offset) if normed else x
        angles = positions[:, None, None] * 1e6 ** -(torch.arange(0, span, 2).double() / span)
        turned = torch.complex(*x[..., :span].chunk(2, dim=2)) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag, x[..., span:]], 2)

    expected = [rotated(wide[:, :, :-2].flatten(1, 2), 0), rotated(wide[:, :, -2], 1), wide[:, :, -1]]
    rotary = Rotary(rotary_table(5000, size, Rope(1e6, share), device), span, *(norms or [None, None]), 1e-6, offset)
    spaced = torch.cat([qkv, qkv], 1)[:, :groups] if offset else qkv  # as a gated layer's is
    actual = backend.split_heads(spaced, positions.to(device), rotary)
    assert_same_function(actual, [qkv, *norms], expected, [wide, *wide_norms])

    keys, values = torch.zeros(2, 8, groups, size, dtype=qkv.dtype, device=device)
    slots = torch.tensor([5, 2], dtype=torch.int32, device=device)
    with torch.no_grad():
        queries = backend.split_heads_into(spaced[3:5], positions[3:5].to(device), rotary, keys, values, slots)
    for cached, whole in zip((queries, keys[slots], values[slots]), actual, strict=True):
        assert_same_bits(cached, whole[3:5])


def test_rms_norm_is_batch_invariant_with_and_without_autograd(backend, device):
    x, weight = randn(3000, 2048, device=device), randn(2048, device=device)
    whole = backend.rms_norm(x, weight, 1e-6)
    wide_x, wide_weight = wide_copies(x, weight)
    expected = wide_x / wide_x.square().mean(1, keepdim=True).sqrt() * wide_weight
    assert_same_function([whole], [x, weight], [expected], [wide_x, wide_weight])
    with torch.no_grad():
        for count in (1, 7, 64, 1025):
            assert_same_bits(backend.rms_norm(x[-count:], weight, 1e-6), whole[-count:])
