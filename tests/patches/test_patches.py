"""Each patch is still needed: without it, a training step on a CPU fails in the way that its file describes."""

import pytest
import torch

from tests.processes import python_command, run

WITHOUT = """
from nvfp4_rl.config.recipe import Optimizer, Parallel
from nvfp4_rl.model.parallel import Rendezvous, start_world
from nvfp4_rl.patches import {patch}
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.trainer import Trainer
from tests.models import random_model

{patch}.apply = lambda *_: None
with start_world(Rendezvous.alone(), Parallel(), "cpu") as world:
    Trainer(random_model(world), Passes(world, 64), Optimizer())._sharded_state(loading=True)
"""


@pytest.mark.parametrize(
    ("patch", "symptom"),
    [
        ("cpu_device", "torch.cuda.current_device()"),
        ("cpu_tensor_methods", "Received torch.BFloat16Tensor"),
        ("adam_state", "assert len(steps) == 1"),
    ],
)
def test_the_gap_is_still_there(patch, symptom):
    if torch.cuda.is_available():
        pytest.skip("the gaps show only without a GPU")
    result = run(python_command("-c", WITHOUT.format(patch=patch)), check=False)
    assert result.returncode == 1
    assert symptom in result.stdout
