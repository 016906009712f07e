"""`nvfp4-rl plan`: what a recipe's precision policy does, what memory it takes, and whether that fits."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from nvfp4_rl.commands.gpus import planned_card
from nvfp4_rl.commands.machine import check_gpu_shapes
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.checks import check_model
from nvfp4_rl.jobs.fitting import as_arguments, settings_that_fit, with_an_fp8_cache
from nvfp4_rl.jobs.memory import estimate_disk, estimate_memory
from nvfp4_rl.jobs.planning import full_sequences, precision_plans, with_settled_layout
from nvfp4_rl.precision.table import COLUMNS, module_rows, modules

_MOST_NODES = 64


def plan(recipe: Recipe, spec: ModelSpec) -> dict[str, Any]:
    plans = precision_plans(recipe, spec)
    weights = [choice.weight for choice in plans.trainer.choices.values()]
    check_model(recipe, spec)
    total = sum(weight.size for weight in weights)
    own_sampler = {"sampler_modules": modules(plans.sampler)}
    return {
        "parameters": total,
        "expert_share": sum(weight.size for weight in weights if weight.part in ("routed", "dense", "shared")) / total,
        "quantized_share": sum(choice.weight.size for choice in plans.trainer.quantized) / total,
        "adapter_parameters": sum(factors.size for factors in plans.adapters.values()),
        "modules": modules(plans.trainer),
        **(own_sampler if recipe.rollout.precision else {}),
        **_resources(with_settled_layout(recipe, spec), spec),
    }


def _resources(recipe: Recipe, spec: ModelSpec) -> dict[str, Any]:
    if recipe.launch.device == "cuda":
        check_gpu_shapes(recipe, spec)
    memory = estimate_memory(recipe, spec)
    disk = estimate_disk(recipe, spec)
    card = planned_card(recipe)
    launch = recipe.launch
    in_fp8 = with_an_fp8_cache(recipe, spec)
    return {
        "layout": {"nodes": launch.nodes, "processes": launch.processes, **recipe.parallel.model_dump()},
        "memory_gib": {
            "trainer": {name: size / GIB for name, size in memory.trainer.items()},
            "sampler": {name: size / GIB for name, size in memory.sampler.items()},
            "runtime": {name: size / GIB for name, size in memory.runtime.items()},
            "peak": memory.peak / GIB,
            "card": card / GIB,
            "host_per_node": launch.processes * memory.host / GIB,
            "base_per_node": launch.processes * memory.base / GIB,
        },
        "full_sequences": {"count": full_sequences(recipe, spec), "tokens": recipe.longest_sequence},
        "fp8_cache": in_fp8 and {"settings": in_fp8, "count": full_sequences(recipe.replaced(in_fp8), spec)},
        "disk_gib": {"checkpoint": disk.checkpoint / GIB, "checkpoints": disk.checkpoints, "peak": disk.peak / GIB},
        "fits": memory.peak <= card,
        "fits_with": _fitting_settings(recipe, spec, card),
    }


def _fitting_settings(recipe: Recipe, spec: ModelSpec, card: float) -> dict[str, Any] | None:
    """Return settings with which the job fits: on these nodes if possible, or else on more."""
    more: dict[str, Any] = {}
    nodes = recipe.launch.nodes
    while nodes <= _MOST_NODES:
        if (settings := settings_that_fit(recipe.replaced(more), spec, card)) is not None:
            return more | settings
        nodes *= 2
        more = {"launch.nodes": nodes} | ({"launch.executor": "slurm"} if recipe.launch.executor == "local" else {})
    return None


def show(summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, width=max(Console().width, 110))
    for key, title in (("modules", None), ("sampler_modules", "In the sampler")):
        if key in summary:
            table = Table(*(Column(name, overflow="fold") for name in COLUMNS), title=title, box=box.SIMPLE_HEAD)
            for row in module_rows(summary[key]):
                table.add_row(*row)
            console.print(table)
    shares = f"{summary['expert_share']:.1%} in experts, {summary['quantized_share']:.1%} quantized"
    adapter = f", and an adapter of {summary['adapter_parameters']:,}" if summary["adapter_parameters"] else ""
    print(f"{summary['parameters']:,} parameters: {shares}{adapter}\n")
    _show_resources(summary)


def _show_resources(summary: dict[str, Any]) -> None:
    layout = summary["layout"]
    memory = summary["memory_gib"]
    disk = summary["disk_gib"]
    print(
        f"Memory per GPU, in GiB, on {layout['nodes']} x {layout['processes']} GPUs "
        f"with parallel.expert={layout['expert']} and parallel.pipeline={layout['pipeline']}"
        + (f", and parallel.context={layout['context']}" if layout["context"] > 1 else "")
    )
    for side in ("trainer", "sampler", "runtime"):
        details = ", ".join(f"{name} {size:.1f}" for name, size in memory[side].items())
        print(f"  {side} {sum(memory[side].values()):6.1f}  ({details})")
    print(f"  peak    {memory['peak']:6.1f}")
    if memory["sampler"]:
        full = summary["full_sequences"]
        print(f"Sequences of {full['tokens']:,} tokens that a sampler decodes at once: {full['count']:,}")
    if in_fp8 := summary["fp8_cache"]:
        print(f"  or {in_fp8['count']:,} in the same memory, with {as_arguments(in_fp8['settings'])}")
    base = f", of which the adapter's base is {memory['base_per_node']:,.0f}" if memory["base_per_node"] else ""
    print(f"Host memory per node: {memory['host_per_node']:,.0f} GiB{base}")
    checkpoints = "1 checkpoint" if disk["checkpoints"] == 1 else f"up to {disk['checkpoints']} checkpoints"
    print(f"Disk: {disk['peak']:,.1f} GiB, with {checkpoints} of {disk['checkpoint']:,.1f}\n")
    card = f"a card of {memory['card']:.0f} GiB"
    if summary["fits"]:
        print(f"It fits {card}, with {memory['card'] - memory['peak']:.1f} GiB to spare.")
    elif summary["fits_with"] is None:
        print(
            f"It does not fit {card}. Try more stages in parallel.pipeline, or for another card set launch.gpu_memory."
        )
    else:
        print(f"It does not fit {card}. It would with:\n  {as_arguments(summary['fits_with'])}")
