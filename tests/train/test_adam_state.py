"""Saving and loading each Adam that Megatron may choose: PyTorch's or Transformer Engine's, on the GPU or the host."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer, hybrid_optimizer

from nvfp4_rl.config.recipe import Optimizer, Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.trainer import Trainer
from tests import forked
from tests.helpers import assert_near, assert_same_bits
from tests.models import random_model
from tests.train.test_trainer import likelihood, samples


@pytest.fixture(params=[False, True], ids=["plain", "offloaded"])
def new_trainer(request, world, monkeypatch):
    if request.param and world.device.type == "cpu":
        pretend_to_have_a_gpu(monkeypatch)
    settings = Optimizer(lr=1e-2, offload=request.param)
    return lambda: Trainer(random_model(world), MicroBatchRunner(world, 64), settings)


def pretend_to_have_a_gpu(monkeypatch):
    """Megatron offloads only what is on a GPU. Here that is every parameter which it has not pinned."""

    def pin(tensor):
        tensor.pinned = True
        return tensor

    def empty(shape, dtype, pin_memory, device):
        return torch.empty(shape, dtype=dtype)

    original = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def sort_by_device(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: not hasattr(tensor, "pinned")))
            patch.setattr(torch.Tensor, "pin_memory", pin)
            return original(*arguments)

    monkeypatch.setattr(HybridDeviceOptimizer, "_get_sub_optimizer_param_groups", sort_by_device)
    without_streams = SimpleNamespace(**vars(torch) | {"cuda": MagicMock(), "empty": empty})
    monkeypatch.setattr(hybrid_optimizer, "torch", without_streams)


def resumed(trainer, fresh, folder, with_optimizer=True):
    trainer.save(folder)
    for target, source in zip(fresh.model.parameters(), trainer.model.parameters(), strict=True):
        target.data.copy_(source)
    fresh.load(folder, with_optimizer)
    return fresh


@pytest.mark.parametrize("updates", [0, 2])
def test_a_loaded_optimizer_makes_the_next_update_as_the_saved_one_does(new_trainer, tmp_path, updates):
    data, unbroken = samples(), new_trainer()
    for _ in range(updates):
        unbroken.step(data, likelihood())
    loaded = resumed(unbroken, new_trainer(), tmp_path)
    for actual, expected in zip(loaded.optimizer_tensors(), unbroken.optimizer_tensors(), strict=True):
        assert_same_bits(actual, expected)
    before = unbroken.model.output_layer.weight.float()
    for trainer in (unbroken, loaded):
        trainer.step(data, likelihood())
    assert_near(loaded.model.output_layer.weight - before, unbroken.model.output_layer.weight - before)


def test_the_moments_of_an_optimizer_that_is_reset_are_zero(new_trainer, tmp_path):
    trained = new_trainer()
    trained.step(samples(), likelihood())
    tensors = list(resumed(trained, new_trainer(), tmp_path, with_optimizer=False).optimizer_tensors())
    assert not any(moment.any() for moment in tensors[1::3] + tensors[2::3])


ON_TWO_STAGES = """
import sys
from tests.train.test_adam_state import resume_with_a_frozen_stage
resume_with_a_frozen_stage(sys.argv[1], int(sys.argv[2]))
"""


def resume_with_a_frozen_stage(folder, frozen_stage):
    pretend_to_have_a_gpu(pytest.MonkeyPatch())
    with start_world(Rendezvous.of_job(), Parallel(pipeline=2), "cpu") as world:

        def new_trainer():
            model = random_model(world).requires_grad_(world.rank != frozen_stage)
            return Trainer(model, MicroBatchRunner(world, 64), Optimizer(lr=1e-2, offload=True))

        data, unbroken = samples(), new_trainer()
        unbroken.step(data, likelihood())
        loaded = resumed(unbroken, new_trainer(), folder)
        for trainer in (unbroken, loaded):
            trainer.step(data, likelihood())
        for actual, expected in zip(loaded.optimizer_tensors(), unbroken.optimizer_tensors(), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("frozen_stage", [0, 1])
def test_offload_saves_and_resumes_beside_a_stage_with_nothing_to_train(tmp_path, frozen_stage):
    forked.python("-c", ON_TWO_STAGES, tmp_path, frozen_stage, ranks=2)
