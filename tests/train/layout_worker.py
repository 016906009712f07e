"""One rank of `test_layouts.py`: take one step on fixed data, and save the whole gradient."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from nvfp4_rl.patches import cpu_without_fused

if sys.argv[3] == "cpu":
    cpu_without_fused.apply()

from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Optimizer, Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.trainer import Trainer
from tests.models import GRANITE, QWEN2, QWEN3, random_model, sampler_for

CASES = {
    "qwen3": (QWEN3, Precision(overrides=[{"match": "*.1.*.down_proj", "format": "bf16"}]), False),
    "qwen2": (QWEN2, Precision(overrides=[{"match": "*.0.*.shared_expert", "format": "fp8"}]), False),
    "granite": (GRANITE, Precision(backward="original"), True),
}


def samples():
    """No token goes to expert 3 in layer 0. In layer 1 the second expert-parallel rank gets none at all."""
    rng = np.random.default_rng(0)
    for length in (9, 30, 17, 5, 23):
        routes = np.array([[rng.permutation(3)[:2], rng.permutation(2)] for _ in range(length - 1)])
        weights = torch.tensor(rng.normal(size=length - 2), dtype=torch.float32)
        yield Sample(rng.integers(0, 67, length), np.arange(2, length), {"weight": weights}, routes)


def whole_gradients(world, trainer):
    """Each rank's optimizer has the reduced gradient of a slice of each parameter."""
    pieces = []
    for weight, parameter, span in trainer.gradient_shards():
        first = trainer.model.local_experts().start * parameter[0].numel() if weight.kind == "routed" else 0
        pieces.append((weight, first + span.start, parameter.main_grad.flatten()[span].cpu().clone()))
    gradients = {}
    for weight, start, values in world.gather(pieces):
        gradients.setdefault(weight.name, torch.full([weight.size], torch.nan))[start : start + len(values)] = values
    return gradients


def measure(world, config, precision, recompute):
    model = random_model(world, config, precision, recompute=recompute)
    trainer = Trainer(model, Passes(world, micro_batch_tokens=32), Optimizer(lr=1e-2, clip_grad=0))
    metrics = trainer.step(list(samples()), lambda s, micro: ((s["logprobs"] * micro.columns["weight"]).sum(), {}))
    gradients = whole_gradients(world, trainer)

    (group,) = sampler_for(world, model).generate([Request([1 + world.rank, 2], [1, 2], 12)])
    completions = world.gather(group)
    scores = trainer.passes.score(model, [Sample(np.array(c.tokens), np.arange(2, 14)) for c in completions])
    gap = max((s["logprobs"] - torch.tensor(c.logprobs)).abs().max() for s, c in zip(scores, completions, strict=True))
    return {"gradients": gradients, "loss": metrics["loss"], "grad_norm": metrics["grad_norm"], "gap": gap.item()}


if __name__ == "__main__":
    with start_world(Rendezvous.of_job(), Parallel(**json.loads(sys.argv[1])), sys.argv[3]) as world:
        results = {name: measure(world, *case) for name, case in CASES.items()}
        if world.rank == 0:
            torch.save(results, Path(sys.argv[2]))
