"""Measuring the inputs of each expert, by which the scale search weighs a weight's error."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.backends.operands import occupied
from nvfp4_rl.distributed.dispatch import Feed
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.quant.input_profile import DIRECTIONS, profile_of, sketch
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import AnySamples

_PRIOR_ROWS = 16  # of the whole layer's mean, which every expert gets beside its own: some see hardly a token


def measure_input_profiles(
    model: LanguageModel, runner: MicroBatchRunner, samples: AnySamples, weights: Sequence[Weight]
) -> dict[str, Tensor]:
    """Return the profile of each of `weights`, whole on every rank's host. BF16 hides the order of the sums."""
    own: dict[Weight, _Sums] = {}
    with ExitStack() as hooks:
        for weight, module in model.named_weights():
            if weight in weights:
                own[weight] = _Sums.zeros(module.shape, torch.device("cpu"))
                hooks.enter_context(module.register_forward_pre_hook(own[weight].add))
        runner.score(model, samples)

    profiles = {}
    for weight in weights:
        total = _Sums.zeros(weight.shape, model.blueprint.device)
        if sums := own.pop(weight, None):
            first = model.local_experts().start if weight.is_routed else 0
            local = slice(first, first + len(sums.rows))
            total.sketches[local], total.rows[local] = sums.sketches, sums.rows
        dist.all_reduce(total.sketches)
        dist.all_reduce(total.rows)
        profile = profile_of(total.means())
        dist.broadcast(profile, 0)  # unlike machines may solve to other bits
        profiles[weight.name] = profile.cpu()
    return profiles


@dataclass(frozen=True)
class _Sums:
    """For each expert of one projection."""

    sketches: Tensor
    rows: Tensor

    @classmethod
    def zeros(cls, shape: Sequence[int], device: torch.device) -> "_Sums":
        experts, _, inputs = shape
        sketches = torch.zeros(experts, inputs, 1 + DIRECTIONS, dtype=torch.float64, device=device)
        return cls(sketches, sketches.new_zeros(experts, 1, 1))

    def add(self, _: Any, inputs: tuple[Tensor, Feed]) -> None:
        x, feed = inputs
        rows = feed.sort(feed.send(x))
        for expert, span in occupied(feed.layout.offsets):
            self.sketches[expert] += sketch(rows[span]).cpu()
            self.rows[expert] += span.stop - span.start

    def means(self) -> Tensor:
        of_the_layer = self.sketches.sum(0) / self.rows.sum()
        return (self.sketches + _PRIOR_ROWS * of_the_layer) / (self.rows + _PRIOR_ROWS)
