"""Which operands the backward uses, against values worked by hand."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from nvfp4_rl import quantize
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.distributed.dispatch import Dispatch
from nvfp4_rl.model.batch import pack
from tests.helpers import assert_near, assert_same_bits
from tests.models import adapted_model, random_model, random_tokens


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("keys", "product", "x_used", "weight_used"),
    [
        ({"backward": "dequantized"}, 6 * 6 + 4 * 2, 4, 2),
        ({"backward": "original"}, 6 * 6 + 4 * 2, 4.75, 2.25),
        ({"backward": "dequantized", "activations": "bf16"}, 6 * 6 + 4.75 * 2, 4.75, 2),
        ({"backward": "original", "activations": "bf16"}, 6 * 6 + 4.75 * 2, 4.75, 2.25),
    ],
)
def test_operands_of_each_backward_mode(world, keys, product, x_used, weight_used, recompute):
    """Beside a 6, the codes are 4 and 6 and so on: 4.75 becomes 4 and 2.25 becomes 2."""
    model = random_model(world, precision=Precision(four_over_six="none", **keys))
    linear = model.decoder.layers[0].mlp.experts.linear_fc1
    linear.weight.data.zero_()[2, 0, :2] = torch.tensor([6, 2.25])
    linear.refresh()
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device=world.device)
    x[0, :2] = torch.tensor([6, 4.75])
    dispatch = Dispatch(linear.backend, torch.tensor([[2]], device=world.device), 4, world.pg_collection.ep)

    values, row_scale = (
        checkpoint(linear, x.requires_grad_(), dispatch, use_reentrant=False)
        if recompute
        else linear(x.requires_grad_(), dispatch)
    )
    assert (values[0, 0] * row_scale[0]).item() == pytest.approx(product, rel=2**-8)
    values[0, 0].backward()
    assert x.grad[0, :2].tolist() == [6, weight_used]
    assert linear.weight.grad[2, 0, :2].tolist() == [6, x_used]
    assert linear.weight.grad.count_nonzero() == 2


def rounded_as(rows, seen):
    """A last bit of an activation can decide a 4-bit code, so the simulation goes on from the layer's own rows."""
    nearest = seen[torch.cdist(rows.detach(), seen).argmin(1)]
    assert_near(nearest, rows)
    return rows + (nearest - rows).detach()


def straight_through_layer(activations, x, router, gate_up, down):
    """A mixture of NVFP4 experts in FP32, with plain autograd."""

    def project(rows, weight):
        rows, weight = (tensor + (tensor.bfloat16() - tensor).detach() for tensor in (rows, weight))
        qx, qw = (quantize(t, s, four_over_six="mse", bound=256) for t, s in ((rows, "token"), (weight, "tensor")))
        product = (rows + (qx.dequantize() - rows).detach()) @ (weight + (qw.dequantize() - weight).detach()).T
        outer = qx.amax[:, None] * qw.amax / 1536**2  # the GEMM rounds before these scales
        return product + ((product / outer).bfloat16() * outer - product).detach()

    logits, chosen = (x @ router.T).topk(2)
    expected = 0
    for expert in range(4):
        gate, up = project(x, gate_up[expert]).chunk(2, 1)
        hidden = torch.nn.functional.silu(gate) * up
        routed = (chosen == expert).any(1)
        output = project(hidden.index_put([routed], rounded_as(hidden[routed], activations)), down[expert])
        expected = expected + output * (logits.softmax(1) * (chosen == expert)).sum(1, keepdim=True)
    return expected


def assert_same_layer(moe, parameters, simulate):
    device = parameters[0].device
    x = torch.randn(50, 128).bfloat16().to(device).requires_grad_()
    wide = [tensor.detach().cpu().float().requires_grad_() for tensor in (x, *parameters)]
    activations = []
    moe.experts.linear_fc2.register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0].detach()))
    actual = moe(x, pack([[0] * 50], device))
    expected = simulate(activations[0].cpu().float(), *wide)
    upstream = torch.randn(50, 128).bfloat16()
    assert_near(actual, expected)
    grads = torch.autograd.grad(actual, [x, *parameters], upstream.to(device))
    for grad, expected_grad in zip(grads, torch.autograd.grad(expected, wide, upstream.float()), strict=True):
        assert_near(grad, expected_grad)


def test_the_layer_equals_a_straight_through_simulation(world):
    moe = random_model(world, precision=Precision()).decoder.layers[0].mlp
    parameters = [moe.router.weight, moe.experts.linear_fc1.weight, moe.experts.linear_fc2.weight]
    assert_same_layer(moe, parameters, straight_through_layer)


@pytest.mark.parametrize("share_factors", [False, True])
def test_an_adapters_gradients_are_those_of_the_merged_straight_through_layer(world, share_factors):
    moe = adapted_model(world, precision=Precision(), share_factors=share_factors).decoder.layers[0].mlp
    first, second = moe.experts.linear_fc1, moe.experts.linear_fc2

    def simulate(activations, x, first_a, first_b, second_a, second_b):
        gate_up = first.weight.double() + 2 * first_b.double() @ first_a.double()
        down = second.weight.double() + 2 * second_b.double() @ second_a.double()
        router = moe.router.weight.cpu().float()
        return straight_through_layer(activations, x, router, gate_up.float(), down.float())

    assert_same_layer(moe, [*first.adapter.parameters(), *second.adapter.parameters()], simulate)


def test_recomputation_gives_the_same_gradients_above_a_frozen_embedding(world):
    batch, gradients = pack([random_tokens(20), random_tokens(7)], world.device), []
    for recompute in (False, True):
        model = random_model(world, recompute=recompute)
        model.embedding.requires_grad_(False)
        model(batch).float().square().sum().backward()
        gradients.append([parameter.grad for parameter in model.decoder.parameters()])
    for plain, recomputed in zip(*gradients, strict=True):
        assert plain.any()
        assert_same_bits(recomputed, plain)


def test_the_backward_keeps_activations_packed(world):
    linear = random_model(world, precision=Precision()).decoder.layers[0].mlp.experts.linear_fc1
    x, saved = torch.ones(10, 128, dtype=torch.bfloat16, device=world.device), []
    dispatch = Dispatch(linear.backend, torch.tensor([[0, 1]] * 10, device=world.device), 4, world.pg_collection.ep)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        linear(x, dispatch)
    assert sum(saved) == 10 * (128 * 4.5 / 8 + 4)
