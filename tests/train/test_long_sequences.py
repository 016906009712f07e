"""Context parallelism's shares, and offloaded activations. `test_layouts.py` has the former on real ranks."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from nvfp4_rl.model.batch import Borrowed, pack
from nvfp4_rl.train.context_parallel import ContextShare
from tests import forked
from tests.helpers import assert_near, randn
from tests.models import at_qwen3s_widths, random_model, random_tokens


def shares_of(batch, ranks):
    groups = [SimpleNamespace(size=lambda: ranks, rank=lambda rank=rank: rank) for rank in range(ranks)]
    return [ContextShare(batch, group).batch for group in groups]


def contexts(batch, tokens):
    """Yield what each row attends to."""
    keys = tokens[batch.key_rows].split(list(batch.sequences.keys))
    for queries, its_keys in zip(batch.sequences.queries, keys, strict=True):
        yield from (tuple(its_keys[: len(its_keys) - later].tolist()) for later in reversed(range(queries)))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 9)), max_size=4), st.integers(5, 20), st.integers(2, 4))
def test_every_row_is_on_one_rank_and_sees_what_came_before_it(others, first, ranks):
    sequences = [list(range(first))]
    sequences += [[*range(lent), *range(100 * n, 100 * n + own)] for n, (lent, own) in enumerate(others, 1)]
    whole = pack(sequences, torch.device("cpu"), [Borrowed(), *(Borrowed(0, lent) for lent, _ in others)])
    shares = shares_of(whole, ranks)
    gathered = torch.cat([share.tokens for share in shares])
    seen = [context for share in shares for context in contexts(share, gathered)]
    assert [context[-1] for context in seen] == gathered.tolist()
    assert [len(context) - 1 for context in seen] == torch.cat([share.positions for share in shares]).tolist()
    expected = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    padding = -len(expected) % (2 * ranks)
    assert sorted(seen) == sorted([*expected, *[(0,)] * padding])


@pytest.mark.long
def test_three_ranks_give_autograds_gradient_with_latents_windows_recurrence_and_shared_prefixes():
    forked.python("-m", "tests.train.context_worker", ranks=3)


def test_ranks_attend_to_equally_many_keys():
    shares = shares_of(pack([np.arange(64)], torch.device("cpu")), 4)
    assert [int((share.positions + 1).sum()) for share in shares] == [64 * 65 // 2 // 4] * 4


@pytest.mark.parametrize("offloads", [False, True])
def test_offloaded_inputs_leave_the_device_and_change_no_gradient(world, offloads):
    batch = pack([random_tokens(40)], world.device)
    plain, model = random_model(world), random_model(world, recompute=True, offloads_inputs=offloads)
    inputs = []
    model.decoder.layers[0].register_forward_hook(
        lambda _, __, output: inputs.append(StorageWeakRef(output[0].untyped_storage()))
    )
    losses = [each(batch).float().square().sum() for each in (plain, model)]
    gc.collect()
    # The last norm keeps only the last layer's output. On a CPU the offloaded tensor is a copy too.
    assert inputs[0].expired() == offloads
    torch.autograd.backward(losses)
    for parameter, expected in zip(model.decoder.parameters(), plain.decoder.parameters(), strict=True):
        assert_near(parameter.grad, expected.grad, 0.01 if world.device.type == "cuda" else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [0, -1], ids=["nvfp4", "bf16"])
def test_the_experts_gradients_at_128k_tokens_are_those_of_shorter_pieces(world, layer):
    """The experts' input has 2^31 values then."""
    length = 1 << 17
    mlp = at_qwen3s_widths(world, length).decoder.layers[layer].mlp
    x, grad = (randn(length, 2048, device=world.device) for _ in range(2))

    def gradients(pieces):
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in (x, *mlp.parameters())]
        for rows, part in zip(x.chunk(pieces), grad.detach().chunk(pieces), strict=True):
            output = mlp(rows, pack([[0]], world.device))
            for total, each in zip(totals, torch.autograd.grad(output, [x, *mlp.parameters()], part), strict=True):
                total += each
        return totals

    for whole, in_pieces in zip(gradients(1), gradients(8), strict=True):
        assert (whole - in_pieces).norm() < 0.01 * in_pieces.norm()
