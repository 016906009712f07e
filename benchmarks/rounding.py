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
_CASES = [("nvfp4_rl", "ppo"), ("nvfp4_rl", "auto"), ("bf16", "auto"), ("nvfp4_weight_only", "auto"), ("fp8", "auto")]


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
    given = dict(setting.split("=", 1) for setting in parser.parse_args().settings)

    def recipe(precision: str, loss: str) -> Recipe:
        settings = _SETTINGS | given | {"precision": precision, "algorithm.loss": loss}
        return load_recipe(_RECIPE, [f"{key}={value}" for key, value in settings.items()])

    with start_world(Rendezvous.alone(), Parallel(), device_type(recipe(*_CASES[0]))) as world:
        print_table("rounding", ({"precision": case[0]} | lost_gradients(recipe(*case), world) for case in _CASES))


if __name__ == "__main__":
    main()
