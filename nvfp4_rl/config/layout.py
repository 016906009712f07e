"""Which rank holds which layers and experts."""

from collections.abc import Mapping
from math import gcd
from pathlib import Path
from typing import Any

from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.saved import latest_of_any_stage


def expert_ranks(recipe: Recipe, model: Architecture) -> int:
    """`auto` is as many as fit into one node, so that no token crosses the network on its way to an expert."""
    if recipe.parallel.expert != "auto":
        return recipe.parallel.expert
    return gcd(model.experts, recipe.launch.processes, recipe.trainer_ranks // recipe.parallel.pipeline)


def with_settled_layout(recipe: Recipe, model: Architecture) -> Recipe:
    """Replace `parallel.expert: auto` by a number. A run keeps the one that its optimizer was saved under."""
    if recipe.parallel.expert != "auto":
        return recipe
    if saved := latest_of_any_stage(Path(recipe.output_dir)):
        then = saved.recipe
        if (then.trainer_ranks, then.parallel.pipeline) == (recipe.trainer_ranks, recipe.parallel.pipeline):
            return recipe.replaced({"parallel.expert": then.parallel.expert})
    return recipe.replaced({"parallel.expert": expert_ranks(recipe, model)})


def stage_of_each_layer(layers: int, stages: int, megatron: Mapping[str, Any]) -> list[int]:
    """Split the layers as Megatron does: evenly, apart from a first or last stage whose size `megatron` gives."""
    sizes = [None] * stages
    for stage, end in ((0, "first"), (-1, "last")):
        sizes[stage] = megatron.get(f"num_layers_in_{end}_pipeline_stage") or sizes[stage]
    even = (layers - sum(filter(None, sizes))) // max(sizes.count(None), 1)
    return [stage for stage, size in enumerate(sizes) for _ in range(size or even)]
