"""The benchmarks need a GPU. This is the part of their set-up that does not."""

import torch

from benchmarks.stock_megatron import with_stock_optimizer
from tests.models import random_model


def test_megatrons_stock_optimizer_steps_in_our_world(world):
    model = random_model(world)
    _, optimizer = with_stock_optimizer(model)
    head = model.output_layer.weight
    head.data.zero_()
    optimizer.reload_model_params()
    head.main_grad.fill_(1.0)
    optimizer.step()
    assert torch.allclose(head.float().cpu(), torch.tensor(-1e-6), rtol=0.02)  # Adam's first step is its learning rate
