"""Whether this machine can run a recipe. It asks the driver, since importing torch takes seconds."""

import logging
import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil

from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.precision.memory import GIB, estimate_memory
from nvfp4_rl.precision.policy import recipe_policy
from nvfp4_rl.precision.te_recipes import check_installed

_QUICKSTART = "For a first run on any machine: nemo-run launch recipes/quickstart.yaml"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GPU:
    name: str
    memory: int
    capability: str


@cache
def visible_gpus() -> list[GPU]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    if result.returncode:
        logger.warning(f"Found no GPU, because nvidia-smi failed: {(result.stdout + result.stderr).strip()}")
        return []
    rows = [line.split(", ") for line in result.stdout.splitlines()]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        rows = [row for name in names for row in rows if name == row[0] or row[1].startswith(name)]
    return [GPU(name, int(size) << 20 if size.isdigit() else 0, capability) for _, _, name, size, capability in rows]


def device_type(recipe: Recipe) -> str:
    if recipe.launch.device != "auto":
        return recipe.launch.device
    return "cuda" if visible_gpus() else "cpu"


def check_machine(recipe: Recipe, model: Architecture, training: bool = True) -> None:
    if recipe.logging.wandb_project and find_spec("wandb") is None:
        raise recipe.error("logging.wandb_project", "the wandb package is not installed.")
    if recipe.trainer.spec == "transformer_engine":
        _check_transformer_engine(recipe)
    on_gpu = device_type(recipe) == "cuda"
    peak = estimate_memory(recipe, model, on_gpu, training).peak
    if on_gpu:
        _check_gpus(recipe, model, peak)
    else:
        _check_cpu(recipe, peak)


def _check_transformer_engine(recipe: Recipe) -> None:
    if device_type(recipe) == "cpu":
        raise recipe.error("trainer.spec", "this needs Transformer Engine and a GPU, and the job would run on a CPU.")
    try:
        check_installed()
    except UserError as error:
        raise recipe.error("trainer.spec", str(error)) from None


def _check_cpu(recipe: Recipe, peak: float) -> None:
    for key, optimizer in {"optimizer": recipe.optimizer, "pretrain.optimizer": recipe.pretrain.optimizer}.items():
        if optimizer.offload:
            raise recipe.error(f"{key}.offload", "on a CPU there is nowhere to offload to. Set it to false.")
    needed, present = recipe.launch.processes * peak, psutil.virtual_memory().total
    if needed > present:
        raise recipe.error(
            "launch",
            f"on a CPU this recipe needs about {needed / GIB:.0f} GiB of memory, and this machine has "
            f"{present / GIB:.0f} GiB. {_QUICKSTART}",
        )


def check_submission(recipe: Recipe, model: Architecture | None) -> None:
    """Check that a Slurm job can be submitted from here."""
    slurm = recipe.launch.slurm
    if slurm.ssh is None and shutil.which("sbatch") is None:
        needs = "" if model is None else f"{_needs(recipe, estimate_memory(recipe, model).peak)}, through Slurm. "
        has = f"This machine has no sbatch, and {_count(visible_gpus())}."
        raise recipe.error("launch.executor", f"{needs}{has} {_QUICKSTART}")
    if slurm.account is None:
        raise recipe.error(
            "launch.slurm.account", "Slurm needs an account. Fill in a site profile: see docs/cluster.md."
        )
    mounted = (mount.split(":")[:2][-1] for mount in slurm.mounts)
    if slurm.container and not any(map(Path(recipe.output_dir).is_relative_to, mounted)):
        problem = f"{recipe.output_dir} is under none of launch.slurm.mounts, so it would vanish with the container."
        raise recipe.error("output_dir", problem)


def _check_gpus(recipe: Recipe, model: Architecture, peak: float) -> None:
    gpus = visible_gpus()
    if len(gpus) < recipe.launch.processes or min(gpu.memory for gpu in gpus) < peak:
        advice = "A small model also runs with launch.device=cpu." if gpus else ""
        raise recipe.error(
            "launch",
            f"{_needs(recipe, peak)}. This machine has {_count(gpus)}. {advice} {_QUICKSTART}".replace("  ", " "),
        )
    if gpus[0].capability != "9.0":
        raise recipe.error(
            "launch.device", f"the kernels need a Hopper GPU, not {gpus[0].name}. Set launch.device=cpu."
        )
    if model.head_size not in (32, 64, 128):
        raise recipe.error("model", f"on a GPU head_dim must be 32, 64 or 128, not {model.head_size}.")
    for stage in ("trainer", "rollout", "pretrain"):
        for choice in recipe_policy(recipe, model, stage).choices.values():
            multiples = (8, 8) if choice.format == "bf16" else (128, 64)
            sizes = choice.weight.shape[1:]
            if choice.weight.kind != "dense" and any(size % step for size, step in zip(sizes, multiples, strict=True)):
                problem = f"{choice.weight.label} is {sizes[0]} x {sizes[1]}, and the GPU's {choice.format} GEMM needs"
                raise recipe.error("model", f"{problem} multiples of {multiples[0]} x {multiples[1]}.")


def _needs(recipe: Recipe, peak: float) -> str:
    gpus = f"{recipe.launch.nodes} x {recipe.launch.processes} Hopper GPUs"
    return f"this recipe needs {gpus} with about {max(peak / GIB, 1):.0f} GiB each"


def _count(gpus: list[GPU]) -> str:
    return f"{len(gpus)} x {gpus[0].name} with {gpus[0].memory / GIB:.0f} GiB" if gpus else "no GPU"
