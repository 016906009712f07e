import pytest
import torch

from nvfp4_rl.backends.differentiable import as_attention
from nvfp4_rl.backends.gpu import common
from nvfp4_rl.backends.operands import Softmax
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.families.mixers import PAGE
from tests.backends.test_attention import FEWER_QUERIES, last_rows, sequences_of, textbook_attention, textbook_of_each
from tests.helpers import assert_near, assert_same_bits, assert_same_function, randn, wide_copies

SHAPES = pytest.mark.parametrize(("heads", "rank", "rotary"), [(128, 512, 64), (20, 512, 64), (4, 64, 16)])


@SHAPES
def test_it_equals_the_textbook(backend, device, heads, rank, rotary):
    lengths = [1, 35, 7] if isinstance(backend, Reference) else [1, 300, 128, 7]
    q = randn(sum(lengths), heads, rank + rotary, device=device)
    latents = randn(sum(lengths), rank + rotary, device=device)
    parts = zip(*(x.split(lengths) for x in wide_copies(q, latents)), strict=True)
    expected = torch.cat([textbook_attention(own, k[:, None], k[:, None, :rank], 0.1) for own, k in parts])
    actual = backend.latent_attention(q, latents, rank, sequences_of(lengths, lengths, device), 0.1)
    assert_near(actual.values, expected)


@SHAPES
@FEWER_QUERIES
@torch.no_grad()
def test_fewer_queries_than_keys_keep_their_bits(backend, device, queries, lengths, heads, rank, rotary):
    if isinstance(backend, Reference):
        heads = min(heads, 2)
    q = randn(sum(lengths), heads, rank + rotary, device=device)
    latents = randn(sum(lengths), rank + rotary, device=device)
    whole = backend.latent_attention(q, latents, rank, sequences_of(lengths, lengths, device), 0.1)
    rows = last_rows(queries, lengths)
    last = backend.latent_attention(q[rows], latents, rank, sequences_of(queries, lengths, device), 0.1)
    assert_same_bits(last.values, whole.values[rows])


@pytest.mark.parametrize("queries", [[1, 150, 64], [1, 70, 3], [1, 1, 1]], ids=str)
@pytest.mark.parametrize(("plain", "rotary", "value"), [(128, 64, 128), (192, 64, 256), (32, 16, 64)])
def test_an_absorbed_forward_has_the_gradients_of_the_expanded_form(backend, device, plain, rotary, value, queries):
    lengths = [1, 150, 64]
    sequences = sequences_of(queries, lengths, device)
    scale = (plain + rotary) ** -0.5
    q = randn(sum(queries), 4, plain + rotary, device=device)
    with torch.no_grad():
        latents = randn(215, 64 + rotary, device=device)
        to_keys, to_values = randn(4, plain + value, 64, device=device, scale=1 / 8).split([plain, value], 1)
        k, v = (
            torch.einsum("tc,hnc->thn", latents[:, :64].float(), m.float()).bfloat16() for m in (to_keys, to_values)
        )
        k = torch.cat([k, latents[:, None, 64:].expand(-1, 4, -1)], 2)
        absorbed = torch.cat([backend.matmul_by_head(q[..., :plain], to_keys.mT), q[..., plain:]], 2)
        result = backend.latent_attention(absorbed, latents, 64, sequences, scale)
        result = result._replace(values=backend.matmul_by_head(result.values, to_values))
    qkv = [q, k.requires_grad_(), v.requires_grad_()]
    wide = wide_copies(*qkv)
    expected = textbook_of_each(*wide, queries, lengths, scale)
    assert_same_function([as_attention(backend, result, *qkv, sequences, Softmax(scale))], qkv, [expected], wide)


@SHAPES
@torch.no_grad()
def test_decode_and_prefill_equal_the_packed_forward(backend, device, monkeypatch, heads, rank, rotary):
    if isinstance(backend, Reference):
        heads = min(heads, 5)
    length = 3 * PAGE if isinstance(backend, Reference) else 66 * PAGE
    q = randn(5 + length, heads, rank + rotary, device=device)
    latents = randn(5 + length, rank + rotary, device=device)
    packed = sequences_of([5, length], [5, length], device)
    expected = backend.latent_attention(q, latents, rank, packed, 0.1).values[5:]

    monkeypatch.setattr(common, "LATENT_SCORE_BYTES", 1 << 25)  # so that the queries are cut in other places
    pages = torch.randperm(length // PAGE, device=device)
    cache = latents[5:].unflatten(0, (-1, PAGE))[pages.argsort()].flatten(0, 1)
    edges = [2 * PAGE + 1, length, 1, PAGE, PAGE + 1, 2 * PAGE, length - 9]
    cases = [([1] * count, (edges * 20)[:count]) for count in (1, 2, 4, 8, 16, 32, 70)]  # ever larger tiles
    for queries, ends in [*cases, ([100, length, 1, 3, 40, 2, 17], edges)]:
        rows = torch.cat([torch.arange(end - count, end) for end, count in zip(ends, queries, strict=True)])
        sequences = sequences_of(queries, ends, device, pages.int().repeat(len(ends), 1))
        assert_same_bits(backend.latent_attention(q[5:][rows], cache, rank, sequences, 0.1).values, expected[rows])


@pytest.mark.parametrize("transposed", [False, True])
@torch.no_grad()
def test_a_product_for_each_head_is_batch_invariant(backend, device, transposed):
    weights = randn(6, 320, 512, device=device)[:, 128:]
    weights = weights.mT if transposed else weights
    x = randn(200, 6, weights.shape[2] + 64, device=device)[..., :-64]
    whole = backend.matmul_by_head(x, weights)
    assert_near(whole, torch.einsum("thk,hnk->thn", x.double(), weights.double()))
    for count in (1, 7, 33):
        assert_same_bits(backend.matmul_by_head(x[-count:], weights), whole[-count:])
