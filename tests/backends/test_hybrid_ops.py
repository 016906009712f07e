"""The gated delta rule against its textbook form, and the other operations of Qwen3.5 and gpt-oss."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

from nvfp4_rl.backends.differentiable import add_bias, delta_rule, swiglu
from nvfp4_rl.backends.operands import DeltaRule, Recurrence, RecurrentState, Scaled
from nvfp4_rl.families.mixers import GatedDeltaNet
from nvfp4_rl.families.spec import Clamp
from tests.backends.test_attention import sequences_of
from tests.helpers import assert_same_bits, assert_same_function, randn, wide_copies

SMALL = GatedDeltaNet(heads=4, key_heads=2, key_size=32, value_size=32, taps=4)
PUBLISHED = GatedDeltaNet(heads=32, key_heads=16, key_size=128, value_size=128, taps=4)


def random_rule(net, device, dtype=torch.bfloat16):
    """Its heads forget within a token, or hardly at all."""
    taps, dt_bias = (
        torch.randn(shape).to(device, dtype).requires_grad_() for shape in [(sum(net.channels), net.taps), net.heads]
    )
    return DeltaRule(net, taps, torch.linspace(-7, 2, net.heads, device=device), dt_bias)


def textbook(x, rule):
    """One sequence, as the paper writes it: S = decay * (1 - strength * k k') S + strength * k v'."""
    net = rule.spec
    channels, strength, step = x.split([sum(net.channels), net.heads, net.heads], 1)
    convolved = conv1d(pad(channels.T, (net.taps - 1, 0)), rule.convolution[:, None], groups=channels.shape[1]).T
    q, k, v = (each.unflatten(1, (-1, net.key_size)) for each in silu(convolved).split(net.channels, 1))
    q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    q, k = (each.repeat_interleave(net.heads // net.key_heads, 1) for each in (q / net.key_size**0.5, k))
    decays = torch.exp(-rule.a_log.exp() * softplus(step + rule.dt_bias))
    state, outputs = x.new_zeros(net.heads, net.key_size, net.value_size), []
    for query, key, value, beta, decay in zip(q, k, v, strength.sigmoid(), decays, strict=True):
        weighed = (beta[:, None] * key)[..., None]
        state = decay[:, None, None] * (state - weighed @ (key[:, None] @ state)) + weighed @ value[:, None]
        outputs.append((query[:, None] @ state)[:, 0])
    return torch.stack(outputs)


def through_a_cache(backend, x, rule, passes):
    """Run a sequence beside another. Each pass is its first token, its last and those that settle, all as counts.

    Tokens that a later pass runs again are given as noise first, as wrong drafts are.
    """
    net, device = rule.spec, x.device
    recent = net.state().recent_tokens(drafts=3)
    state = RecurrentState(
        torch.full((3, *net.state().matrices), torch.nan, device=device), x.new_full((3, recent, net.inputs), torch.nan)
    )
    out, absorbed = x.new_empty(len(x), net.heads, net.value_size), 0
    for (start, end, settled), (kept, _, _) in zip(passes, [*passes[1:], (len(x),) * 3], strict=True):
        given = torch.cat([x[:2], x[start:kept], torch.randn_like(x[kept:end])])
        recurrence = Recurrence(*torch.tensor([[1, 2], [0, absorbed], [2, settled]], dtype=torch.int32, device=device))
        sequences = replace(sequences_of([2, end - start], [2, end], device), recurrence=recurrence)
        out[start:kept] = backend.delta_rule(given, rule, sequences, state)[2 : 2 + kept - start]
        absorbed = settled
    return out


# Two chunks of a prompt, a token, and steps that are launched ahead, of whose three drafts 3, 0, 3 and 1 stay.
PASSES = [(0, 2, 2), (2, 70, 70), (70, 71, 71), (71, 75, 72), (75, 79, 72), (76, 80, 76), (80, 84, 77), (82, 90, 90)]


def check_against_the_textbook(backend, net, lengths):
    x, rule = randn(sum(lengths), net.inputs, device=backend.device), random_rule(net, backend.device)
    inputs = [x, rule.convolution, rule.dt_bias]
    wide = wide_copies(*inputs)
    wide_rule = DeltaRule(net, wide[1], rule.a_log.cpu().double(), wide[2])
    expected = torch.cat([textbook(each, wide_rule) for each in wide[0].split(lengths)])
    actual = delta_rule(backend, x, rule, sequences_of(lengths, lengths, backend.device))
    assert_same_function([actual], inputs, [expected], wide, tolerance=0.02)


def test_outputs_and_gradients(backend):
    check_against_the_textbook(backend, SMALL, [1, 70, 3])


@pytest.mark.gpu
def test_outputs_and_gradients_at_the_published_widths(gpu):
    """Some releases of the library and of Triton compute these gradients wrongly on Hopper."""
    check_against_the_textbook(gpu, PUBLISHED, [131, 2, 64])


@torch.no_grad()
def test_chunks_steps_and_rejected_drafts_keep_the_bits_of_a_whole_sequence(backend, device):
    net = SMALL if device.type == "cpu" else PUBLISHED
    x, rule = randn(95, net.inputs, device=device), random_rule(net, device)
    whole = backend.delta_rule(x, rule, sequences_of([5, 90], [5, 90], device), None)[5:]
    assert_same_bits(through_a_cache(backend, x[5:], rule, PASSES), whole)


@pytest.mark.parametrize("by_silu", [False, True])
def test_a_gate_that_is_a_slice_of_a_projection(backend, device, by_silu):
    x, projected = randn(9, 1100, device=device), randn(9, 1200, device=device, scale=3)
    wide_x, wide = wide_copies(x, projected)
    expected = wide_x * (silu if by_silu else torch.sigmoid)(wide[:, 100:])
    assert_same_function([backend.gate(x, projected[:, 100:], by_silu)], [x, projected], [expected], [wide_x, wide])


def test_a_norm_that_is_centred_on_zero(backend, device):
    x, weight = randn(40, 128, device=device), randn(128, device=device, scale=0.1)
    wide_x, wide = wide_copies(x, weight)
    expected = wide_x / wide_x.square().mean(1, keepdim=True).sqrt() * (1 + wide)
    assert_same_function([backend.rms_norm(x, weight, 1e-6, 1.0)], [x, weight], [expected], [wide_x, wide])


def clamped(gate_up, limit=2):
    gate, up = gate_up.chunk(2, 1)
    gate = gate.minimum(torch.tensor(limit))
    return (up.clip(-limit, limit) + 1) * gate / (1 + torch.exp(-1.702 * gate))


def test_the_clamped_activation(backend, device):
    gate_up = randn(30, 2 * 1100, device=device, scale=2)
    [wide] = wide_copies(gate_up)
    limit = 2.003  # no BF16 value, since conventions differ on the slope at the limit itself
    assert_same_function(
        [swiglu(backend, Scaled(gate_up), Clamp(limit, 1.702))], [gate_up], [clamped(wide, limit)], [wide]
    )


def test_experts_biases(backend, device):
    rows, bias, scale = randn(30, 1100, device=device), randn(8, 1100, device=device), torch.rand(30) + 0.5
    expert = torch.randint(8, (30,), dtype=torch.int32).sort().values
    scaled, wide_bias = wide_copies(rows * scale[:, None].to(device), bias)
    actual = add_bias(backend, Scaled(rows, scale.to(device)), bias, expert.to(device))
    assert_same_function([actual], [rows, bias], [scaled + wide_bias[expert]], [scaled, wide_bias])
