"""Staleness against the synchronous loop, on the same two CPU processes, with long-tailed episodes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import fmean

from benchmarks.jobs import train
from benchmarks.tables import Row, print_table
from nvfp4_rl import Problem, Turn
from nvfp4_rl.envs.environments import Game
from nvfp4_rl.envs.rewards import checksum_reward

_SETTINGS = [
    "steps=30",
    "pretrain.steps=0",
    "eval.prompts=1",
    "launch.device=cpu",
    f"data.environment={__file__}:long_tailed",
    "rollout.prompts=4",
    "rollout.samples=4",
    "rollout.max_tokens=8",
    "rollout.max_episode_tokens=160",
]
_STALE = ["rollout.max_staleness=8", "rollout.max_in_flight=36"]
_IN_TURNS = [*_STALE, "rollout.sampler_ranks=0"]
_LOOPS = {
    "synchronous": [],
    "overlap, max_staleness 2": ["rollout.max_staleness=2", "rollout.max_in_flight=12"],
    "overlap, max_staleness 8": _STALE,
    "overlap, max_staleness 8, keep_cache": [*_STALE, "rollout.keep_cache=true"],
    "in turns, max_staleness 8": _IN_TURNS,
    "in turns, max_staleness 8, keep_cache": [*_IN_TURNS, "rollout.keep_cache=true"],
}


def long_tailed(problem: Problem, rng: Random) -> Game:
    """Half of the episodes have one turn, and one in 16 has 16."""
    reply = yield Turn(problem.prompt)
    for _ in range(min(int(rng.paretovariate(1.0)), 16) - 1):
        reply = yield Turn("?")
    return {"policy": checksum_reward(reply, "")}


def _rows(folder: Path) -> Iterator[Row]:
    for number, (name, settings) in enumerate(_LOOPS.items()):
        steps = train("quickstart.yaml", folder / str(number), [*_SETTINGS, *settings], ranks=2).steps
        yield {
            "": name,
            "s per step": fmean(step["seconds"] for step in steps),
            "sampled tokens/s": sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps),
            "mean staleness": fmean(step["staleness_mean"] for step in steps),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table("overlap", _rows(Path(scratch)))
