"""Whether this machine can run a recipe."""

import logging
import shutil
from importlib.util import find_spec
from pathlib import Path

import psutil

from nvfp4_rl.backends.gpu.chips import kernels_for
from nvfp4_rl.backends.gpu.limits import check_grouped, check_rank, check_shapes
from nvfp4_rl.checkpoint.saved import checkpoint_folders
from nvfp4_rl.commands import gpus
from nvfp4_rl.config.algorithm import TEACHER
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.paths import DRAFTER
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import PassingError, UserError, blaming
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.integrations.te_recipes import check_installed
from nvfp4_rl.jobs.drafter import drafter_spec
from nvfp4_rl.jobs.fitting import as_arguments, settings_that_fit
from nvfp4_rl.jobs.memory import Memory, estimate_disk, estimate_memory
from nvfp4_rl.jobs.planning import precision_plans
from nvfp4_rl.jobs.teacher import teacher_model

QUICKSTART = "For a first run on any machine: nemo-run launch recipes/quickstart.yaml"
_ONE_GPU = (
    "With low-rank updates, Qwen3-30B-A3B trains on one GPU: nemo-run launch recipes/qwen3_moe_nvfp4_rl_1gpu.yaml"
)

logger = logging.getLogger(__name__)


def device_type(recipe: Recipe) -> str:
    if recipe.launch.device != "auto":
        return recipe.launch.device
    return "cuda" if gpus.visible_gpus() else "cpu"


def check_machine(recipe: Recipe, spec: ModelSpec, training: bool = True) -> None:
    if recipe.logging.wandb_project and find_spec("wandb") is None:
        raise recipe.error("logging.wandb_project", "the wandb package is not installed.")
    on_gpu = device_type(recipe) == "cuda"
    memory = estimate_memory(recipe, spec, on_gpu, training)
    if on_gpu:
        _check_gpu_memory(recipe, spec, memory, training)
    else:
        _check_cpu_memory(recipe, memory.peak)
    check_device(recipe, spec)


def check_device(recipe: Recipe, spec: ModelSpec) -> None:
    """Make the checks of the device that do not rest on an estimate of memory."""
    if device_type(recipe) == "cpu":
        _check_cpu(recipe)
        return
    found = gpus.visible_gpus()
    if not found:
        raise recipe.error("launch.device", f"this needs a GPU, and this machine has none. {QUICKSTART}")
    for gpu in found:
        kernels_for(int(gpu.capability.partition(".")[0]), recipe.launch.kernels)
    gpus.check_driver()
    gpus.check_compiler()
    check_gpu_shapes(recipe, spec)
    if recipe.trainer.spec == "transformer_engine":
        try:
            check_installed()
        except UserError as error:
            raise recipe.error("trainer.spec", str(error)) from None


def check_gpu_shapes(recipe: Recipe, spec: ModelSpec) -> None:
    plans = precision_plans(recipe, spec)
    with blaming("lora.rank"):
        check_rank(recipe.lora.rank)
    with blaming("model"):
        for plan in (plans.trainer, plans.sampler, *plans.stages.values()):
            check_shapes(spec, plan)
    if teacher := teacher_model(recipe, spec):
        with blaming(TEACHER):
            check_shapes(*teacher)
    if drafter := drafter_spec(recipe, spec):
        with blaming(DRAFTER):
            check_grouped(drafter.attention)


def check_disk(recipe: Recipe, spec: ModelSpec) -> None:
    """Refuse a run that cannot save once, and warn of one that will fill the disk later."""
    folder = Path(recipe.output_dir, "checkpoints")
    disk = estimate_disk(recipe, spec)
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    free += sum(file.stat().st_size for file in folder.glob("step_*.partial/**/*"))  # the next save removes them
    stored = checkpoint_folders(folder)
    if not disk.checkpoints or (stored and stored[-1].name >= f"step_{recipe.steps:08}"):
        return
    problem = (
        f"a checkpoint takes {disk.checkpoint / GIB:.3g} GiB and the run up to {disk.peak / GIB:.4g} GiB, "
        f"and {recipe.output_dir} has {free / GIB:.3g} GiB free."
    )
    if free < disk.checkpoint:
        raise recipe.error("output_dir", problem)
    if free + len(stored) * disk.checkpoint < disk.peak:
        logger.warning(f"The disk will fill up: {problem} Make room, or lower checkpoint.keep.")


def how_to_fit(recipe: Recipe, spec: ModelSpec, card: float) -> str:
    settings = settings_that_fit(recipe, spec, card)
    if settings is None:
        return "No setting makes it fit: it needs more GPUs, or larger ones."
    return f"It fits with: {as_arguments(settings)}"


def needs(recipe: Recipe, peak: float) -> str:
    count = f"{recipe.launch.nodes} x {recipe.launch.processes} GPUs"
    return f"this recipe needs {count} with about {peak / GIB:.0f} GiB each"


def smaller_jobs(recipe: Recipe) -> str:
    return f"{QUICKSTART}\n{_ONE_GPU}" if recipe.launch.world_size > 1 and not recipe.lora.rank else QUICKSTART


def gpus_here() -> str:
    found = gpus.visible_gpus()
    return f"{len(found)} x {found[0].name} with {found[0].memory / GIB:.0f} GiB" if found else "no GPU"


def _check_cpu(recipe: Recipe) -> None:
    if recipe.trainer.spec == "transformer_engine":
        raise recipe.error("trainer.spec", "this needs Transformer Engine and a GPU, and the job would run on a CPU.")
    for key in ("optimizer.offload", "pretrain.optimizer.offload", "sft.optimizer.offload"):
        if recipe.value(key):
            raise recipe.error(key, "on a CPU there is nowhere to offload to. Set it to false.")


def _check_cpu_memory(recipe: Recipe, peak: float) -> None:
    needed = recipe.launch.processes * peak
    present = psutil.virtual_memory().total
    if needed > present:
        raise recipe.error(
            "launch",
            f"on a CPU this recipe needs about {needed / GIB:.0f} GiB of memory, and this machine has "
            f"{present / GIB:.0f} GiB. {smaller_jobs(recipe)}",
        )


def _check_gpu_memory(recipe: Recipe, spec: ModelSpec, memory: Memory, training: bool) -> None:
    found = gpus.visible_gpus()
    lack = f"{needs(recipe, memory.peak)}. This machine has {gpus_here()}."
    if len(found) < recipe.launch.processes:
        on_cpu = " A small model also runs with launch.device=cpu." if found else ""
        raise recipe.error("launch", f"{lack}{on_cpu} {smaller_jobs(recipe)}", PassingError)
    if memory.peak > (card := gpus.usable_memory(found)):
        advice = f" {how_to_fit(recipe, spec, card)}" if training else ""
        if memory.peak - sum(memory.runtime.values()) > card:
            raise recipe.error("launch", f"{lack}{advice}")
        # The tensors are counted, but the rest is an allowance.
        logger.warning(f"Memory may run out: {lack}{advice}")
    needed = recipe.launch.processes * memory.host
    present = psutil.virtual_memory().total
    if recipe.launch.processes * memory.base > present:
        problem = f"the adapter's base takes {recipe.launch.processes * memory.base / GIB:.0f} GiB of host memory"
        raise recipe.error("lora.rank", f"{problem}, and this machine has {present / GIB:.0f} GiB.")
    if needed > present:
        logger.warning(f"Host memory may run out: this needs about {needed / GIB:.0f} GiB of {present / GIB:.0f}.")
