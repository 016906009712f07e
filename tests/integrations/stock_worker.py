"""One rank of `test_stock_spec.py`."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from examples import pretrain_with_megatron
from nvfp4_rl import fake_quantize
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from tests.helpers import assert_near
from tests.integrations.stock_layers import config_for, gpt_model, prepare

AS_THE_PRESET = {"four_over_six": "mse", "bound": 256}


def by_the_method(x, gate_up, down):
    """One expert in FP32, from the public quantizer alone."""

    def project(rows, weight):
        return fake_quantize(rows, **AS_THE_PRESET) @ fake_quantize(weight, scale="tensor", **AS_THE_PRESET).T

    gate, up = project(x, gate_up).chunk(2, dim=1)
    return project((torch.nn.functional.silu(gate) * up).bfloat16().float(), down)


def compare_with_the_method(world):
    """Every rank knows all experts and all ranks' tokens, and so what its own outputs and gradients must be."""
    device = world.device
    config = config_for(device, expert_model_parallel_size=world.size, moe_shared_expert_intermediate_size=None)
    layer = gpt_model(config, device).decoder.layers[1].mlp
    torch.manual_seed(0)
    shapes = [(4, 128), (4, 128, 128), (4, 128, 64), (world.size, 40, 128), (world.size, 40, 128)]
    router, gate_up, down, x, upstream = ((torch.randn(shape) / 4).bfloat16().float() for shape in shapes)
    own = slice(world.rank * 4 // world.size, (world.rank + 1) * 4 // world.size)
    ours = [layer.experts.linear_fc1.weight, layer.experts.linear_fc2.weight]
    with torch.no_grad():
        for parameter, values in zip([layer.router.weight, *ours], [router, gate_up[own], down[own]], strict=True):
            parameter.copy_(values)
    own_x = x[world.rank, :, None].to(device, torch.bfloat16).requires_grad_()
    out = layer(own_x)[0][:, 0]
    out.backward(upstream[world.rank].to(out))

    tokens = x.requires_grad_().flatten(0, 1)
    best, chosen = (tokens @ router.T).topk(2)
    shares = torch.zeros(len(tokens), 4).scatter(1, chosen, best.softmax(1))
    matrices = zip(gate_up.requires_grad_(), down.requires_grad_(), strict=True)
    expected = sum(shares[:, [expert]] * by_the_method(tokens, *each) for expert, each in enumerate(matrices))
    expected.backward(upstream.flatten(0, 1))
    # A BF16 rounding between the projections flips a few 4-bit codes. Unquantized experts are 0.2 away.
    assert_near(out, expected.view_as(x)[world.rank], 0.05)
    assert_near(own_x.grad[:, 0], x.grad[world.rank], 0.03)
    assert_near(ours[0].grad, gate_up.grad[own], 0.01)
    assert_near(ours[1].grad, down.grad[own], 0.05)
    print("As the method")


def run_the_example(world, folder, steps):
    local = {"transformer_impl": "local", "use_cpu_initialization": True}
    config = replace(pretrain_with_megatron.model_config(), **local)
    pretrain_with_megatron.pretrain(config, int(steps), Path(folder), world.device)


if __name__ == "__main__":
    task, device_type, *arguments = sys.argv[1:]
    ranks = Rendezvous.of_job()
    with start_world(ranks, Parallel(expert=ranks.size), device_type) as started:
        torch.manual_seed(0)
        prepare(started.device)
        globals()[task](started, *arguments)
