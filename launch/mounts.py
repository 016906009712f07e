"""Where a container's paths lie outside it."""

from pathlib import Path

from nvfp4_rl.config.launch import Slurm
from nvfp4_rl.config.recipe import Recipe


def on_host(path: Path, slurm: Slurm) -> Path | None:
    """Return the host's name for a path of the job, or None if it exists only in the container."""
    if slurm.container is None:
        return path
    targets = {}
    for mount in ",".join(slurm.mounts).split(","):
        source, *rest = mount.split(":")
        targets[Path(rest[0] if rest else source)] = Path(source)
    innermost = next((folder for folder in (path, *path.parents) if folder in targets), None)
    return None if innermost is None else targets[innermost] / path.relative_to(innermost)


def host_output_dir(recipe: Recipe) -> Path:
    folder = Path(recipe.output_dir)
    return (on_host(folder, recipe.launch.slurm) or folder) if recipe.launch.executor == "slurm" else folder
