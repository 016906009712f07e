"""The kernels of Qwen3.5 and gpt-oss in Triton's interpreter, against FP64."""

import pytest
import torch
from torch.nn.functional import silu

from nvfp4_rl.backends.gpu.hopper import Hopper
from nvfp4_rl.backends.gpu.portable import Portable
from nvfp4_rl.backends.operands import DeltaRule, Scaled
from nvfp4_rl.backends.triton import delta_rule
from nvfp4_rl.families.mixers import GatedDeltaNet
from nvfp4_rl.families.spec import Clamp
from tests.backends.emulator import emulate
from tests.backends.interpreted import CPU, assert_close
from tests.backends.test_attention import sequences_of
from tests.backends.test_hybrid_ops import PASSES, clamped, random_rule, textbook, through_a_cache
from tests.helpers import assert_same_bits

BACKEND = Portable(CPU)


@torch.no_grad()
def test_the_delta_rule_whole_and_through_a_cache(monkeypatch):
    monkeypatch.setattr(delta_rule, "TILE", delta_rule.TILE._replace(rows=64))  # for fewer programs
    net = GatedDeltaNet(heads=2, key_heads=1, key_size=64, value_size=64, taps=4)
    x, rule = torch.randn(90, net.inputs), random_rule(net, CPU, torch.float32)
    expected = textbook(x.double(), DeltaRule(net, *(each.double() for each in rule[1:])))
    assert_close(through_a_cache(BACKEND, x, rule, PASSES), expected)
    spaced = torch.cat([x[:9], x[:9]], 1)[:, : net.inputs]
    assert_close(BACKEND.delta_rule(spaced, rule, sequences_of([9], [9], CPU), None), expected[:9])


@pytest.mark.parametrize("size", [32, 128])
@torch.no_grad()
def test_hoppers_walk_in_the_emulator(monkeypatch, size):
    emulate(monkeypatch)
    net, backend = GatedDeltaNet(heads=2, key_heads=1, key_size=size, value_size=size, taps=4), Hopper(CPU)
    x, rule = torch.randn(95, net.inputs).bfloat16(), random_rule(net, CPU)
    whole = backend.delta_rule(x, rule, sequences_of([5, 90], [5, 90], CPU), None)[5:]
    expected = textbook(x[5:].double(), DeltaRule(net, *(each.double() for each in rule[1:])))
    torch.testing.assert_close(whole.double(), expected, rtol=2**-8, atol=1e-5)
    assert_same_bits(through_a_cache(backend, x[5:], rule, PASSES), whole)


@pytest.mark.parametrize("by_silu", [False, True])
def test_gates(by_silu):
    x, projected, grad = (
        torch.randn(3, 1100, requires_grad=True),
        torch.randn(3, 1200, requires_grad=True),
        torch.randn(3, 1100),
    )
    outputs = BACKEND.gate(x, projected[:, 100:], by_silu), x * (silu if by_silu else torch.sigmoid)(projected[:, 100:])
    for actual, expected in zip(
        *([each, *torch.autograd.grad(each, [x, projected], grad)] for each in outputs), strict=True
    ):
        assert_close(actual, expected)


def test_biases_and_the_clamped_activation():
    rows, bias, scale, expert = 2 * torch.randn(3, 1100), torch.randn(4, 1100), torch.rand(3), torch.tensor([0, 3, 3])
    assert_close(BACKEND.add_bias(Scaled(rows, scale), bias, expert.int()), rows * scale[:, None] + bias[expert])
    expected, grad = clamped(rows.requires_grad_()), torch.randn(3, 550)
    assert_close(BACKEND.swiglu(Scaled(rows), Clamp(2, 1.702)), expected)
    assert_close(
        BACKEND.swiglu_gradient(Scaled(rows), grad, Clamp(2, 1.702)), *torch.autograd.grad(expected, rows, grad)
    )
