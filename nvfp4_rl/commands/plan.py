"""`nvfp4-rl plan`: what a recipe's precision policy does, and what memory it takes."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.precision.memory import GIB, estimate_memory
from nvfp4_rl.precision.policy import recipe_policy
from nvfp4_rl.precision.table import COLUMNS, module_rows, modules


def plan(recipe: Recipe, model: Architecture) -> dict[str, Any]:
    policy = recipe_policy(recipe, model)
    weights = [choice.weight for choice in policy.choices.values()]
    total = sum(weight.size for weight in weights)
    own_sampler = {"sampler_modules": modules(recipe_policy(recipe, model, "rollout"))}
    return {
        "parameters": total,
        "expert_share": sum(weight.size for weight in weights if weight.kind != "dense") / total,
        "quantized_share": sum(choice.weight.size for choice in policy.quantized) / total,
        "modules": modules(policy),
        **(own_sampler if recipe.rollout.precision else {}),
        "memory_gib": _memory(recipe, model) if model.family.trainable else None,
    }


def _memory(recipe: Recipe, model: Architecture) -> dict[str, Any]:
    memory = estimate_memory(recipe, model)
    return {
        "trainer": {name: size / GIB for name, size in memory.trainer.items()},
        "sampler": {name: size / GIB for name, size in memory.sampler.items()},
        "peak": memory.peak / GIB,
    }


def show(summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, width=max(Console().width, 110))
    for key, title in (("modules", None), ("sampler_modules", "In the sampler")):
        if key in summary:
            table = Table(*(Column(name, overflow="fold") for name in COLUMNS), title=title, box=box.SIMPLE_HEAD)
            for row in module_rows(summary[key]):
                table.add_row(*row)
            console.print(table)
    shares = f"{summary['expert_share']:.1%} in experts, {summary['quantized_share']:.1%} quantized"
    console.print(f"{summary['parameters']:,} parameters: {shares}\n")
    if summary["memory_gib"] is None:
        console.print("This family cannot be trained, so there is no estimate of memory.")
        return
    console.print("Memory per GPU, in GiB")
    for side in ("trainer", "sampler"):
        parts = summary["memory_gib"][side]
        details = ", ".join(f"{name} {size:.1f}" for name, size in parts.items())
        console.print(f"  {side} {sum(parts.values()):6.1f}  ({details})")
    console.print(f"  peak    {summary['memory_gib']['peak']:6.1f}")
