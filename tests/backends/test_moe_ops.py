import pytest
import torch

from nvfp4_rl.backends.differentiable import combine, swiglu
from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.families.spec import MoE, SigmoidRouter
from tests.helpers import assert_same_bits, assert_same_function, randn, wide_copies


def test_ties_go_to_the_lower_expert(backend, device):
    logits = torch.tensor([[1.0, 3.0, 3.0, 2.0, 3.0], [0.0, 0.0, 0.0, 0.0, 0.0]], device=device)
    assert backend.route(logits, 4, normalize=True)[0].tolist() == [[1, 2, 4, 3], [0, 1, 2, 3]]


def test_nan_logits_still_choose_real_experts(backend, device):
    chosen, _ = backend.route(torch.full((1, 5), float("nan"), device=device), 4, normalize=True)
    assert set(chosen[0].tolist()) <= set(range(5))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("replayed", [True, False])
def test_the_chosen_experts_probabilities(backend, device, normalize, replayed):
    logits = torch.randn(9, 60, device=device, requires_grad=True)
    (wide,) = wide_copies(logits)
    expected = torch.rand(9, 60).argsort(1)[:, :6] if replayed else wide.topk(6).indices
    shares = wide.softmax(1).gather(1, expected)
    chosen, probs = backend.route(logits, 6, normalize, expected.short().to(device) if replayed else None)
    assert torch.equal(chosen.cpu(), expected)
    assert_same_function([probs], [logits], [shares / shares.sum(1, keepdim=True) if normalize else shares], [wide])


def test_a_sigmoid_router_by_hand(backend, device):
    scores = torch.tensor([[0.9, 0.1, 0.5, 0.5, 0.6, 0.2]] * 2, device=device)
    bias = torch.tensor([0, -0.05, 0, 0, 0, 0.5], device=device)
    moe = MoE(6, 3, 16, normalize_top_k=True, sigmoid=SigmoidRouter(groups=3, kept_groups=2, scale=2.6))
    chosen, probs = backend.route_by_sigmoid(scores.logit(), bias, moe)
    assert chosen.tolist() == [[5, 4, 2]] * 2  # the best expert's group is the worst, with 0.95 against 1 and 1.3
    assert probs[0].tolist() == pytest.approx([0.4, 1.2, 1.0])
    chosen, _ = backend.route_by_sigmoid(scores * torch.nan, bias, moe)
    assert set(chosen[0].tolist()) <= set(range(6))


@pytest.mark.parametrize(("normalize", "replayed"), [(True, False), (False, True)])
def test_a_sigmoid_routers_weights_leave_its_bias_out(backend, device, normalize, replayed):
    logits = torch.randn(9, 160, device=device, requires_grad=True)
    bias = torch.randn(160)
    (wide,) = wide_copies(logits)
    expected = torch.rand(9, 160).argsort(1)[:, :6] if replayed else (wide.sigmoid() + bias).topk(6).indices
    shares = wide.sigmoid().gather(1, expected)
    shares = 2.5 * (shares / shares.sum(1, keepdim=True) if normalize else shares)
    moe = MoE(160, 6, 16, normalize, sigmoid=SigmoidRouter(groups=1, kept_groups=1, scale=2.5))
    given = expected.short().to(device) if replayed else None
    chosen, probs = backend.route_by_sigmoid(logits, bias.to(device), moe, given)
    assert torch.equal(chosen.cpu(), expected)
    assert_same_function([probs], [logits], [shares], [wide])


def test_grouping_by_hand(backend, device):
    groups = backend.group_by_expert(torch.tensor([[3, 0], [0, 2], [3, 2]], device=device), 4)
    assert groups.offsets.tolist() == [0, 2, 2, 4, 6]
    assert groups.source.tolist() == [0, 1, 1, 2, 0, 2]
    assert groups.expert.tolist() == [0, 0, 2, 2, 3, 3]
    assert groups.rows.tolist() == [[4, 0], [1, 2], [5, 3]]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 17, 256, 3000])
def test_routing_equals_the_reference(gpu, reference, tokens):
    logits = torch.randn(tokens, 128)
    on_gpu = gpu.group_by_expert(gpu.route(logits.cuda(), 8, normalize=True)[0], 128)
    on_cpu = reference.group_by_expert(reference.route(logits, 8, normalize=True)[0], 128)
    for name in ("offsets", "source", "expert", "rows"):
        assert torch.equal(getattr(on_gpu, name).cpu(), getattr(on_cpu, name)), name


@pytest.mark.parametrize("scaled", [True, False])
def test_swiglu(backend, device, scaled):
    gate_up, row_scale = randn(9, 2 * 768, device=device), torch.rand(9) + 0.5
    (wide,) = wide_copies(gate_up.cpu() * row_scale[:, None] if scaled else gate_up)
    gate, up = wide.chunk(2, dim=1)
    actual = swiglu(backend, Scaled(gate_up, row_scale.to(device) if scaled else None))
    assert_same_function([actual], [gate_up], [gate * gate.sigmoid() * up], [wide])


@pytest.mark.parametrize("scaled", [True, False])
def test_combine(backend, device, scaled):
    values, row_scale = randn(15, 640, device=device), torch.rand(15) + 0.5
    rows, probs = torch.randperm(15).view(5, 3), torch.rand(5, 3, device=device, requires_grad=True)
    wide_values, wide_probs = wide_copies(values.cpu() * row_scale[:, None] if scaled else values, probs)
    actual = combine(backend, Scaled(values, row_scale.to(device) if scaled else None), rows.int().to(device), probs)
    expected = torch.einsum("tkh,tk->th", wide_values[rows], wide_probs)
    assert_same_function([actual], [values, probs], [expected], [wide_values, wide_probs])


def test_the_experts_sum_is_rounded_before_it_is_added(backend, device):
    outputs, onto = Scaled(randn(15, 640, device=device)), randn(5, 640, device=device)
    rows, probs = torch.randperm(15, device=device).int().view(5, 3), torch.rand(5, 3, device=device)
    total = combine(backend, outputs, rows, probs, onto)
    assert_same_bits(total, onto + combine(backend, outputs, rows, probs))
    grad = torch.randn_like(total)
    assert_same_bits(torch.autograd.grad(total, onto, grad)[0], grad)
