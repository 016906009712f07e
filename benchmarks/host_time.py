"""What the host alone spends on a rollout: a stand-in for the model draws each token at once. It needs no GPU."""

import argparse
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.tables import Row, print_table
from nvfp4_rl.commands.starting import entered
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.distributed.world import Rendezvous, World, start_world
from nvfp4_rl.engine.executor import Executor, Outputs
from nvfp4_rl.engine.inputs import Inputs
from nvfp4_rl.engine.states import States
from nvfp4_rl.jobs.assembly import Assembly, build_buffer
from nvfp4_rl.jobs.inputs import task_of, with_commits
from nvfp4_rl.jobs.planning import model_spec

_SENTENCE = "The girl has 16 stamps and sells 6, so she has 10 stamps left.\n"


def _recite(text: np.ndarray, end: int, length: int, inputs: Inputs, **_: Any) -> Outputs:
    """Each token ends its reply with a chance of 1 in `length`."""
    given = inputs.on_device
    positions = given.positions[given.rows].numpy()
    ends = np.random.default_rng(positions).random(len(positions)) < 1 / length
    tokens = np.where(ends, end, text[positions % len(text)])
    drawn = np.stack([tokens, -np.ones(len(tokens)), np.zeros(len(tokens))])
    return Outputs(torch.from_numpy(drawn), (), torch.from_numpy(tokens).int(), None, ())


def host_time(recipe: Recipe, world: World, length: int, rollouts: int) -> Iterator[Row]:
    job = Assembly(recipe, model_spec(recipe), world)
    tokenizer = job.chat.tokenizer
    text = np.array(tokenizer.encode(_SENTENCE, add_special_tokens=False))
    with (
        closing(job.colocated_samplers()) as samplers,
        mock.patch.object(Executor, "_forward", partial(_recite, text, tokenizer.eos_token_id, length)),
        mock.patch.object(States, "before_step", lambda *_: None),  # copying pages is the device's work
    ):
        samplers.sampler.runs_ahead = True  # as on a GPU
        policy = job.policy(None, samplers)
        buffer = build_buffer(recipe, task_of(recipe, job.chat, None), policy)
        policy.sync_weights()
        buffer.collect(policy.version)  # the workers start
        start = time.perf_counter()
        replies = [
            each.loss_tokens
            for _ in range(rollouts)
            for group in buffer.collect(policy.version)[0]
            for each in group.trajectories
        ]
        seconds = time.perf_counter() - start
    yield {"replies": len(replies) / rollouts, "tokens": sum(replies) / rollouts, "seconds": seconds / rollouts}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("recipe", help="of a model that fits in the host's memory")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--length", type=int, default=70, help="of a reply on average, but for rollout.max_tokens")
    arguments = parser.parse_intermixed_args()
    recipe = with_commits(entered(load_recipe(arguments.recipe, arguments.settings)))
    if recipe.rollout.speculation.method != "none":
        parser.error("the stand-in takes no drafts. Set rollout.speculation.method=none")
    with start_world(Rendezvous.alone(), Parallel(), "cpu") as world:
        print_table("The mean of 12 rollouts", host_time(recipe, world, arguments.length, rollouts=12))


if __name__ == "__main__":
    main()
