"""The benchmarks need a GPU. This is the part of their set-up that does not."""

import torch

from benchmarks.stale_run import stale_run
from benchmarks.stock_megatron import with_stock_optimizer
from nvfp4_rl.config.load import load_recipe
from tests.models import random_model
from tests.processes import TINY


def test_megatrons_stock_optimizer_steps_in_our_world(world):
    model = random_model(world)
    _, optimizer = with_stock_optimizer(model)
    head = model.output_layer.weight
    head.data.zero_()
    optimizer.reload_model_params()
    head.main_grad.fill_(1.0)
    optimizer.step()
    assert torch.allclose(head.float().cpu(), torch.tensor(-1e-6), rtol=0.02)  # Adam's first step is its learning rate


def test_the_stress_studys_rollouts_are_all_equally_old(world):
    settings = ["rollout.max_staleness=2", "rollout.max_in_flight=12", "steps=5", "eval.every=3"]
    result = stale_run(load_recipe(TINY, settings), world)
    ages = [(step["staleness_mean"], step["staleness_max"]) for step in result["steps"]]
    assert ages == [(0, 0), (1, 1), (2, 2), (2, 2), (2, 2)]
    assert [each["step"] for each in result["evaluations"]] == [0, 3, 5]
