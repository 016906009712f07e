"""Qwen3.5-35B-A3B and gpt-oss-20b, with random weights."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

from torch import Tensor

from benchmarks.against_vllm import generate
from benchmarks.models import FLAGSHIP, free_memory, full_sampler
from benchmarks.points import TAIL, prefill_milliseconds, step_milliseconds
from benchmarks.tables import Row
from benchmarks.timing import wall_seconds
from benchmarks.training import training_step
from nvfp4_rl.backends.gpu.delta_rule_backward import chunked_delta_rule
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.operands import DeltaRule, Sequences
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.families.reading import text_part

MODELS = {
    name.partition("/")[2]: json.loads((SHIPPED / f"models/{name}.json").read_text())
    for name in ("Qwen/Qwen3.5-35B-A3B", "openai/gpt-oss-20b")
}
# Three of Gated DeltaNet and one of attention. The head keeps its share of the work.
FOUR_LAYERS = {**text_part(MODELS["Qwen3.5-35B-A3B"]), "num_hidden_layers": 4, "vocab_size": 24832}


def hybrid_decode(world: World) -> Iterator[Row]:
    """Milliseconds for a step or a prefill, the host's work included, in the flagship's precision."""
    for name, config in MODELS.items():
        sample = partial(generate, full_sampler(world, FLAGSHIP, Limits(32, 8704, 100_000), config))
        steps = {f"{count} x {context:,}": step_milliseconds(sample, count, context) for count, context in TAIL}
        prefill = prefill_milliseconds(sample, 8000)
        yield {"model": name, **steps, "the tail": sum(steps.values()), "prefill of 8,000": prefill}
        del sample
        free_memory()


def hybrid_training(world: World) -> Iterator[Row]:
    """What exactness costs a step: our token-by-token forward, against the library's chunked one."""
    yield exactness_cost(training_step(world, Precision(), FOUR_LAYERS))


def exactness_cost(step: Callable[[], object]) -> Row:
    def chunked(_: Backend, x: Tensor, rule: DeltaRule, sequences: Sequences) -> Tensor:
        return chunked_delta_rule(x, rule, sequences)

    exact = wall_seconds(step, 5)
    with mock.patch("nvfp4_rl.model.delta_net.delta_rule", chunked):
        inexact = wall_seconds(step, 5)
    return {"exact, ms": exact * 1e3, "chunked, ms": inexact * 1e3, "ratio": exact / inexact}
