"""A one-GPU recipe's trained tokens a second, with random weights and responses of realistic lengths."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from statistics import fmean
from typing import Any
from unittest import mock

from benchmarks.points import response_lengths
from benchmarks.tables import Row, print_table
from nvfp4_rl.commands.machine import check_machine, device_type
from nvfp4_rl.commands.starting import entered
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.distributed.world import Rendezvous, World, start_world
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.jobs.checks import check_recipe
from nvfp4_rl.jobs.planning import model_spec, with_settled_layout
from nvfp4_rl.jobs.rehearse import fakes, rank
from nvfp4_rl.rollout.episodes import Group
from nvfp4_rl.rollout.samplers import ColocatedSamplers

_LONGEST = 8192  # of `response_lengths`


class _Rewarding(ColocatedSamplers):
    """Every group has two rewards, so all of its tokens are trained on."""

    def _receive(self) -> list[Group]:
        groups = super()._receive()
        for trajectory in (each for group in groups for each in group.trajectories):
            trajectory.reward = trajectory.sample % 2
        return groups


def steps_of(recipe: Recipe, world: World) -> Iterator[dict[str, Any]]:
    """Yield each step's metrics. Every four prompts have the same lengths, in proportion to `rollout.max_tokens`."""
    spec, rollout = model_spec(recipe), recipe.rollout
    job = rank.WithRandomPrompts(with_settled_layout(recipe, spec), spec, world)
    sampler = job.sampler()
    submit = sampler.submit
    lengths = cycle(-(-length * rollout.max_tokens // _LONGEST) for length in response_lengths(4 * rollout.samples))
    completions: list[Completion] = []

    def submit_with_its_length(request: Request) -> list[Completion]:
        started = submit(replace(request, max_tokens=next(lengths)))
        completions.extend(started)
        return started

    runner, carries_over = fakes.runner(recipe, sampler), rollout.max_staleness > 0
    samplers = _Rewarding(world, runner, fakes.balancer(recipe), job.plans.frozen, StopSignal(), carries_over)
    with closing(samplers), mock.patch.object(sampler, "submit", submit_with_its_length):
        before = 0
        for metrics in rank.train(job, samplers, recipe.steps, card=None):
            so_far = sum(len(completion.logprobs) for completion in completions)
            yield metrics | {"sampled_tokens": so_far - before}
            before = so_far


def rows(steps: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """One for each step as it ends, and then one for all but the first."""
    done = []
    for step in steps:
        done.append(step)
        yield {"step": len(done), **_summary([step])}
    yield {"step": f"2 to {len(done)}", **_summary(done[1:])}


def _summary(steps: list[dict[str, Any]]) -> Row:
    gaps = [step["logprob_gap_max"] for step in steps if step["logprob_gap_max"] is not None]
    return {
        "s per step": fmean(step["seconds"] for step in steps),
        "of which rollout": fmean(step["seconds_rollout"] for step in steps),
        "trained tokens": fmean(step["tokens"] for step in steps),
        "sampled tokens": fmean(step["sampled_tokens"] for step in steps),  # fewer, if earlier steps did the work
        "tokens a pass": fmean(step["tokens_per_pass"] for step in steps),
        "trained tokens/s": sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps),
        "mean staleness": fmean(step["staleness_mean"] for step in steps),
        "gap": max(gaps, default=""),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.staleness", description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=4, help="to time, after a first that compiles and fills the batch")
    arguments = parser.parse_intermixed_args()
    recipe = entered(load_recipe(arguments.recipe, [*arguments.settings, f"steps={1 + arguments.steps}"]))
    check_machine(recipe, check_recipe(recipe))
    with start_world(Rendezvous.alone(), Parallel(), device_type(recipe)) as world:
        print_table("staleness", rows(steps_of(recipe, world)))


if __name__ == "__main__":
    main()
