"""How much quantizing each expert projection harms the policy, from one forward and one backward pass.

Quantizing a projection moves its output rows by `delta`. To second order, that moves the policy by a KL
divergence of `E[(g . delta)^2] / 2`, where `g` is the gradient of the log-probability of tokens that the policy
itself sampled. Rows are taken to err independently, and changes of routing are not seen.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.distributed.dispatch import Feed
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import QuantizedProjection
from nvfp4_rl.train.divergence import Estimate
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import AnySamples, Samples

_FOLDS = 8  # of the samples, whose spread gives the standard errors


@dataclass(frozen=True)
class Harms:
    sums: dict[Weight, Tensor]  # the KL divergence that each projection adds, over the tokens of each fold
    tokens: Tensor  # of each fold

    @cached_property
    def values(self) -> dict[Weight, float]:
        return {weight: self.of([weight]).value for weight in self.sums}

    def of(self, weights: Sequence[Weight]) -> Estimate:
        """Per sampled token."""
        return Estimate.ratio(torch.stack([self.sums[weight] for weight in weights]).sum(0), self.tokens)


def estimate_harms(model: LanguageModel, runner: MicroBatchRunner, samples: AnySamples) -> Harms:
    """Return the harm of each quantized projection of a frozen `model`."""
    weights = [choice.weight for choice in model.blueprint.plan.quantized_experts]
    numbers = range(len(samples))
    folds = [Samples.of(samples).select(numbers[first::_FOLDS]) for first in range(min(_FOLDS, len(samples)))]
    sums = torch.stack([_summed_harms(model, runner, fold, weights) for fold in folds], dim=1)
    tokens = torch.stack([fold.loss_tokens.sum() for fold in folds])
    return Harms(dict(zip(weights, sums, strict=True)), tokens)


def _summed_harms(model: LanguageModel, runner: MicroBatchRunner, samples: Samples, weights: list[Weight]) -> Tensor:
    totals = torch.zeros(len(weights), dtype=torch.float64, device=model.blueprint.device)
    with ExitStack() as hooks:
        for weight, module in model.named_weights():
            if weight in weights:
                hooks.enter_context(module.register_forward_hook(partial(_watch, totals[weights.index(weight)])))
        if model.pre_process:  # no weight needs a gradient, so the activations must ask for one
            hooks.enter_context(model.embedding.register_forward_hook(lambda _, __, rows: rows.requires_grad_()))
        runner.backward(model, samples, lambda scores, _: (scores["logprobs"].sum(), {}))
    dist.all_reduce(totals)
    return totals.cpu()


def _watch(
    total: Tensor, projection: QuantizedProjection, inputs: tuple[Tensor, Feed], outputs: tuple[Tensor, Tensor]
) -> None:
    x, feed = inputs
    values, row_scale = outputs
    with torch.no_grad():
        rows = feed.sort(feed.send(x))
        unquantized = projection.backend.grouped_matmul(rows, projection.weight, feed.layout.offsets)
        delta = (values * row_scale[:, None] - unquantized).to(values.dtype)

    def add(grad: Tensor) -> None:
        total.add_((grad.float() * delta).sum(1).square().sum() / 2)

    values.register_hook(add)
