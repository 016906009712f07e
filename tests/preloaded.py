"""What the parent of `tests.forked`'s processes imports."""

from importlib import import_module

from nvfp4_rl.patches import cpu_without_fused

cpu_without_fused.apply()
for name in ("nvfp4_rl.jobs.rl", "nvfp4_rl.jobs.evaluate", "nvfp4_rl.jobs.export", "torch.utils.tensorboard"):
    import_module(name)
