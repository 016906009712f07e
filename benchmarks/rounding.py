"""How many tokens lose their gradient when a step's updates are too small to teach anything. It runs on a CPU too."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from unittest import mock

import torch
from torch import Tensor

from benchmarks.stale_run import stale_run
from benchmarks.tables import Row, print_table
from nvfp4_rl.commands.machine import device_type
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.distributed.world import Rendezvous, World, start_world
from nvfp4_rl.train.micro_batches import Scores, Statistics
from nvfp4_rl.train.objective import RLObjective
from nvfp4_rl.train.packing import MicroBatch

_RECIPE = "recipes/smollm2_word_problems.yaml"
_SETTINGS = {
    "steps": 1,
    "data.reward": "checksum",  # as good as random, so that every group has advantages
    "data.eval_path": "generated:word_problems",
    "eval.prompts": 1,
    "algorithm.mini_batches": 4,
    "optimizer.lr": 1e-6,
    "optimizer.warmup_steps": 0,
    "rollout.prompts": 16,
    "rollout.samples": 4,
    "rollout.max_tokens": 48,
    "rollout.temperature": 1,
}
_CASES = {
    "nvfp4_rl, PPO's loss": ["precision=nvfp4_rl", "algorithm.loss=ppo"],
    "nvfp4_rl": ["precision=nvfp4_rl"],
    "fp8, PPO's loss": ["precision=fp8", "algorithm.loss=ppo"],
    "only an FP8 cache, PPO's loss": ["precision={experts: bf16, cache: fp8}", "algorithm.loss=ppo"],
    "nvfp4_weight_only": ["precision=nvfp4_weight_only"],
    "bf16": ["precision=bf16"],
}


def lost_gradients(recipe: Recipe, world: World) -> Row:
    with _watching_gradients() as seen:
        steps = stale_run(recipe, world)["steps"]
    is_lost = torch.cat(seen)
    return {
        "loss": recipe.algorithm.settled(recipe.precision).loss,
        "tokens with an advantage": len(is_lost),
        "% without a gradient": 100 * is_lost.float().mean().item(),
        "clipped_share": fmean(step["clipped_share"] for step in steps),
    }


@contextmanager
def _watching_gradients() -> Iterator[list[Tensor]]:
    """Note of each token with an advantage whether autograd gives its log-probability a gradient of 0."""
    seen: list[Tensor] = []
    unwatched = RLObjective.__call__

    def watched(objective: RLObjective, scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
        scores["logprobs"].register_hook(lambda grad: seen.append(grad[micro.columns["advantage"] != 0] == 0))
        return unwatched(objective, scores, micro)

    with mock.patch.object(RLObjective, "__call__", watched):
        yield seen


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rounding", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    options = parser.parse_args()
    given = dict(setting.partition("=")[::2] for setting in options.settings)
    settings = [f"{key}={value}" for key, value in (_SETTINGS | given).items()]
    recipes = {name: load_recipe(_RECIPE, [*settings, *_CASES[name]]) for name in options.cases}
    with start_world(Rendezvous.alone(), Parallel(), device_type(recipes[options.cases[0]])) as world:
        print_table("rounding", ({"": name} | lost_gradients(recipe, world) for name, recipe in recipes.items()))


if __name__ == "__main__":
    main()
