"""Training and whole RL steps, on four layers that are all NVFP4 or all BF16."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.models import FOUR_LAYERS, free_memory, random_model, random_tokens
from benchmarks.tables import Row
from benchmarks.timing import wall_seconds
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.config.recipe import Optimizer
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.jobs.assembly import Assembly
from nvfp4_rl.jobs.memory import estimate_memory
from nvfp4_rl.jobs.planning import cache_tokens, model_spec
from nvfp4_rl.rollout.episodes import Assignment, Group, Recording, Trajectory
from nvfp4_rl.rollout.weight_updates import update_sampler
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Sample
from nvfp4_rl.train.trainer import Trainer

MICRO_BATCHES = 4
TOKENS = 8192
_RL_RECIPE = Path(__file__).with_name("rl_step.yaml")


def training(world: World) -> Iterator[Row]:
    """Forward, backward, optimizer and requantization, with each micro-batch one sequence of 8k tokens."""
    seconds = _on_both_sides(lambda precision: wall_seconds(training_step(world, precision), 5))
    yield {"BF16 ms": seconds[0] * 1e3, "NVFP4 ms": seconds[1] * 1e3, "speed-up": seconds[0] / seconds[1]}


def training_step(world: World, precision: Precision, config: dict[str, Any] = FOUR_LAYERS) -> Callable[[], object]:
    trainer = Trainer(random_model(world, config, precision), MicroBatchRunner(world, TOKENS), Optimizer())
    tokens = (np.array(random_tokens(TOKENS + 1, config)) for _ in range(MICRO_BATCHES))
    samples = [Sample(sequence, np.arange(1, TOKENS + 1)) for sequence in tokens]
    return partial(trainer.step, samples, lambda scores, _: (-scores["logprobs"].mean(), {}))


def shared_prompt(world: World) -> Iterator[Row]:
    """A training step on eight replies of 1k tokens to one prompt of 16k."""
    yield prefix_saving(world, FOUR_LAYERS, 16384, 1024)


def prefix_saving(world: World, config: dict[str, Any], prompt: int, reply: int) -> Row:
    model, opening = random_model(world, config, Precision()), random_tokens(prompt, config)
    samples = [Sample(np.array(opening + random_tokens(reply, config)), prompt + np.arange(reply)) for _ in range(8)]
    trainer = Trainer(model, MicroBatchRunner(world, 2 * prompt + 8 * reply), Optimizer())
    step = partial(trainer.step, samples, lambda scores, _: (-scores["logprobs"].mean(), {}))
    once = wall_seconds(step, 3)
    with mock.patch("nvfp4_rl.train.micro_batches.worth_sharing", return_value=None):
        each = wall_seconds(step, 3)
    return {"for each sample, ms": each * 1e3, "once, ms": once * 1e3, "speed-up": each / once}


def rl_step(world: World) -> Iterator[Row]:
    """Sampling 8 prompts x 8 samples x 1,024 new tokens, the GRPO update, and the sampler's new weights."""
    sides = _on_both_sides(partial(_rl_step, world))
    for name, side in zip(("BF16", "NVFP4"), sides, strict=True):
        yield {"": name, **side, "speed-up": sides[0]["s"] / side["s"]}


def _rl_step(world: World, precision: Precision) -> dict[str, Any]:
    torch.cuda.reset_peak_memory_stats()
    recipe = load_recipe(_RL_RECIPE, ["precision.experts=bf16", "rollout.exact=false"] if precision == BF16 else [])
    spec = model_spec(recipe)
    steps = count(1)
    gaps = []
    trainer = Trainer(
        random_model(world, spec.config, recipe.precision), MicroBatchRunner(world, TOKENS), recipe.optimizer
    )
    rollout = recipe.rollout
    learner = Assembly(recipe, spec, world).learner(Policy(trainer, Chat(byte_tokenizer(), frozenset())), None)
    limits = Limits(64, recipe.longest_sequence, cache_tokens(recipe))
    sampler = Sampler(trainer.model.blueprint, world.alone, limits)
    update_sampler(sampler, trainer.model, 0)

    def step() -> None:
        number = next(steps)
        seeds = np.random.default_rng(number).integers(1 << 62, size=(rollout.prompts, rollout.samples)).tolist()
        length = recipe.data.max_prompt_tokens
        requests = [Request(random_tokens(length, spec.config), row, rollout.max_tokens) for row in seeds]
        groups = []
        for prompt, completions in enumerate(sampler.generate(requests)):
            played = [Recording(Trajectory("policy", each.index, reward=each.index % 2)) for each in completions]
            for recording, completion in zip(played, completions, strict=True):
                recording.add(completion)
            groups.append(Group(Assignment(prompt, Problem("", ""), rollout.samples, 1.0, 0), []))
            groups[-1].add(played)
        gaps.append(learner.update(learner.prepare(groups, number - 1), number)["logprob_gap_max"])
        update_sampler(sampler, trainer.model, number)

    return {
        "s": wall_seconds(step, 2),
        "largest gap": max(gaps),
        "peak GiB": torch.cuda.max_memory_allocated() / GIB,
        "planned GiB": estimate_memory(recipe, spec).peak / GIB,
    }


def _on_both_sides[T](measure: Callable[[Precision], T]) -> list[T]:
    results = []
    for precision in (BF16, Precision()):
        results.append(measure(precision))
        free_memory()
    return results
