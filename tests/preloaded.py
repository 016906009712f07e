"""What the parent of `tests.forked`'s processes imports."""

from importlib import import_module

from nvfp4_rl.patches import cpu_without_fused

cpu_without_fused.apply()
for name in ("nvfp4_rl.train.job", "nvfp4_rl.train.inspection", "nvfp4_rl.export.writer", "torch.utils.tensorboard"):
    import_module(name)
