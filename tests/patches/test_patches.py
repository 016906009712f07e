"""Each patch is still needed: without it, a training step on a CPU fails in the way that its file describes."""

from contextlib import nullcontext

import pytest
import torch
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

import nvfp4_rl.te
from nvfp4_rl.config.recipe import Optimizer
from nvfp4_rl.patches import offloading_twice
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.trainer import Trainer
from tests import forked
from tests.models import random_model
from tests.processes import ENVIRONMENT, python_command, run, train_command
from tests.train.test_adam_state import pretend_to_have_a_gpu

# Prints the error's type, and the last of Megatron's modules that it passed through. Neither changes with its wording.
WITHOUT = """
import sys, traceback
from nvfp4_rl.config.recipe import Optimizer, Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.trainer import Trainer
from tests.models import random_model

for patch in sys.argv[1:]:
    sys.modules[f"nvfp4_rl.patches.{patch}"].apply = lambda *_: None
try:
    with start_world(Rendezvous.alone(), Parallel(), "cpu") as world:
        Trainer(random_model(world), MicroBatchRunner(world, 64), Optimizer())._sharded_state(loading=True)
except Exception as error:
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
    print(type(error).__name__, "in", [name for name in modules if name.startswith("megatron.")][-1])
else:
    print("no error")
"""
OPTIMIZER_NAME = """
import sys
sys.modules["transformer_engine"] = None
from nvfp4_rl.config.recipe import Optimizer, Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.trainer import Trainer
from tests.models import random_model

with start_world(Rendezvous.alone(), Parallel(), "cpu") as world:
    print(Trainer(random_model(world), MicroBatchRunner(world, 64), Optimizer()).optimizer_name)
"""
APEX = """
import torch

class FusedAdam(torch.optim.Optimizer):
    def __init__(self, params, **defaults):
        super().__init__(params, defaults)

FusedSGD = FusedAdam
"""


@pytest.mark.parametrize(
    ("left_out", "outcome"),
    [
        ([], "no error"),
        (["cpu_device"], "RuntimeError in megatron.core.tensor_parallel.layers"),
        (["cpu_tensor_methods"], "TypeError in megatron.core.optimizer.distrib_optimizer"),
        (["adam_state"], "AssertionError in megatron.core.optimizer.distrib_optimizer"),
    ],
)
def test_the_gap_is_still_there(left_out, outcome):
    if torch.cuda.is_available():
        pytest.skip("the gaps show only without a GPU")
    assert forked.python("-c", WITHOUT, *left_out).stdout.splitlines()[-1] == outcome


@pytest.mark.parametrize(("is_patched", "copies"), [(True, 1), (False, 2)])
def test_megatron_still_copies_offloaded_weights_twice(world, monkeypatch, is_patched, copies):
    if world.device.type == "cpu":
        pretend_to_have_a_gpu(monkeypatch)
    if not is_patched:
        monkeypatch.setattr(offloading_twice, "applied", nullcontext)
    copy, sizes = HybridDeviceOptimizer._get_sub_optimizer_param_groups, []

    def counting(*arguments):
        on_the_host, *others = copy(*arguments)
        sizes.extend(each.numel() for group in on_the_host for each in group["params"])
        return on_the_host, *others

    monkeypatch.setattr(HybridDeviceOptimizer, "_get_sub_optimizer_param_groups", counting)
    model = random_model(world)
    Trainer(model, MicroBatchRunner(world, 64), Optimizer(offload=True))
    assert sum(sizes) == copies * sum(each.numel() for each in model.parameters())


@pytest.mark.gpu
@pytest.mark.te
def test_grouped_linear_still_cannot_run_a_custom_quantizer(monkeypatch):
    import transformer_engine.pytorch as te

    recipe, module = nvfp4_rl.te.recipe(), te.GroupedLinear(1, 128, 128, params_dtype=torch.bfloat16)
    monkeypatch.setattr(te.module.grouped_linear, "general_grouped_gemm", te.cpp_extensions.general_grouped_gemm)
    with te.autocast(recipe=recipe), pytest.raises((RuntimeError, TypeError)):
        module(torch.ones(16, 128, dtype=torch.bfloat16, device="cuda"), [16])


@pytest.fixture
def with_apex(tmp_path):
    """A stand-in for NVIDIA's apex, which only its containers have."""
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex/optimizers.py").write_text(APEX)
    return ENVIRONMENT | {"PYTHONPATH": f"{tmp_path}:{ENVIRONMENT['PYTHONPATH']}"}


@pytest.mark.long
def test_the_optimizer_comes_from_apex_without_transformer_engine(with_apex):
    assert run(python_command("-c", OPTIMIZER_NAME), env=with_apex).stdout.endswith("FusedAdam from apex\n")


@pytest.mark.long
def test_a_cpu_job_leaves_the_gpu_optimizers_alone(with_apex, tmp_path):
    assert "trained with AdamW from torch" in run(train_command(tmp_path / "run", "steps=1"), env=with_apex).stdout


@pytest.mark.long
def test_megatron_still_imports_flash_linear_attention_for_layers_of_its_own():
    program = "import sys, megatron.core.ssm.gated_delta_net; print('fla' in sys.modules)"
    assert run(python_command("-W", "ignore", "-c", program)).stdout.split()[-1] == "True"
