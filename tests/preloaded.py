"""What a process imports once, before it forks those that run jobs on the CPU."""

import gc
import os
from importlib import import_module

from nvfp4_rl.commands.starting import import_megatron_quietly
from nvfp4_rl.patches import cpu_without_fused

MODULES = (
    "nvfp4_rl.commands.machine",
    "nvfp4_rl.commands.main",
    "nvfp4_rl.jobs.evaluate",
    "nvfp4_rl.jobs.export",
    "nvfp4_rl.jobs.rl",
    "torch.utils.tensorboard",
)

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a fork cannot use CUDA, and libraries would try if they saw a GPU
cpu_without_fused.apply()
import_megatron_quietly()
for name in MODULES:
    import_module(name)
gc.freeze()  # or each fork's collections would walk, and so copy, all that was imported
