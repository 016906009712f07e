"""One rank of `test_layouts.py`: take one step on fixed data, and save the whole gradient."""

import json
import math
import sys
from functools import partial
from itertools import product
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
from nvfp4_rl.train.megatron_settings import megatron_settings
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from nvfp4_rl.train.trainer import Trainer
from tests.models import GPT_OSS, GRANITE, QWEN2, QWEN3, adapted_model, random_model, sampler_for

ONE_IN_BF16 = Precision(overrides=[{"match": "*.1.*.down_proj", "format": "bf16"}])
SHARED_IN_FP8 = Precision(overrides=[{"match": "*.0.*.shared_expert", "format": "fp8"}])
CASES = {
    "qwen3": partial(random_model, config=QWEN3, precision=ONE_IN_BF16),
    "qwen2": partial(random_model, config=QWEN2, precision=SHARED_IN_FP8),
    "granite": partial(random_model, config=GRANITE, precision=Precision(backward="original"), recompute=True),
    "weight-only": partial(random_model, config=QWEN3, precision=Precision(activations="bf16")),
    "gpt-oss": partial(random_model, config=GPT_OSS, precision=Precision()),
    "adapter": partial(adapted_model, config=QWEN2, precision=ONE_IN_BF16),
    "unshared adapter": partial(adapted_model, config=GRANITE, share_factors=False, recompute=True),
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
    model, pieces = trainer.model, []
    factors = {
        factor: (f"{weight.name}.{name}", adapter.factors.shapes[name])
        for weight, adapter in model.named_adapters()
        for name, factor in adapter.named_parameters()
    }
    for weight, parameter, span in trainer.gradient_shards():
        name, shape = factors.get(parameter, (weight.name, weight.shape))
        first = model.local_experts().start * parameter[0].numel() if parameter.shape != shape else 0
        pieces.append((name, math.prod(shape), first + span.start, parameter.main_grad.flatten()[span].cpu().clone()))
    gradients = {}
    for name, size, start, values in world.gather(pieces):
        gradients.setdefault(name, torch.full([size], torch.nan))[start : start + len(values)] = values
    return gradients


def weighted(scores, micro):
    return (scores["logprobs"] * micro.columns["weight"]).sum(), {}


def trainer_of(world, model, **megatron):
    runner = MicroBatchRunner(world, micro_batch_tokens=32)
    return Trainer(model, runner, Optimizer(lr=1e-2, clip_grad=0), megatron_settings(megatron))


def added_up(world, overlap, ends_with_last):
    """The gradient of the second of two updates, which is given in three calls. The first changes no weight."""
    trainer = trainer_of(world, CASES["qwen3"](world), overlap_grad_reduce=overlap)
    data = list(samples())
    trainer.step(data[:1], weighted, lr_scale=0)
    trainer.forward_backward(data[:2], weighted)
    trainer.forward_backward(data[2:3], weighted)
    trainer.forward_backward(data[3:], weighted, is_last=ends_with_last)
    trainer.optim_step()
    return whole_gradients(world, trainer)


def measure(world, model):
    trainer = trainer_of(world, model)
    metrics = trainer.step(list(samples()), weighted)
    gradients = whole_gradients(world, trainer)

    (group,) = sampler_for(world, model).generate([Request([1 + world.rank, 2], [1, 2], 12)])
    completions = world.gather(group)
    scores = trainer.runner.score(model, [Sample(np.array(c.tokens), np.arange(2, 14)) for c in completions])
    pairs = [(scores[number], completion) for number, completion in enumerate(completions)]
    gap = max((s["logprobs"] - torch.tensor(c.logprobs)).abs().max() for s, c in pairs)
    return {"gradients": gradients, "loss": metrics["loss"], "grad_norm": metrics["grad_norm"], "gap": gap.item()}


if __name__ == "__main__":
    with start_world(Rendezvous.of_job(), Parallel(**json.loads(sys.argv[1])), sys.argv[3]) as world:
        results = {name: measure(world, build(world)) for name, build in CASES.items()}
        results["qwen3"]["added up"] = [added_up(world, *how) for how in product([False, True], repeat=2)]
        if world.rank == 0:
            torch.save(results, Path(sys.argv[2]))
