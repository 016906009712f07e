"""The mean square of each input of each expert, by which the scale search weighs a weight's error."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.backends.operands import occupied
from nvfp4_rl.distributed.dispatch import Feed
from nvfp4_rl.families.weights import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes

_PRIOR_ROWS = 16  # of the whole layer's mean, which every expert gets beside its own: some see hardly a token


def measure_input_means(
    model: LanguageModel, passes: Passes, samples: Sequence[Sample], weights: Sequence[Weight]
) -> dict[str, Tensor]:
    """Return `[E, K]` for each of `weights`, whole on every rank's host. BF16 hides the order of the sums."""
    device = model.blueprint.device
    own: dict[Weight, Tensor] = {}  # for each local expert its sums of squares, and then its count of rows
    with ExitStack() as hooks:
        for weight, module in model.named_weights():
            if weight in weights:
                own[weight] = torch.zeros(module.shape[0], module.shape[2] + 1, dtype=torch.float64, device=device)
                hooks.enter_context(module.register_forward_pre_hook(partial(_add_rows, own[weight])))
        passes.score(model, samples)

    means = {}
    for weight in weights:
        experts, _, inputs = weight.shape
        totals = torch.zeros(experts, inputs + 1, dtype=torch.float64, device=device)
        if weight in own:
            first = model.local_experts().start if weight.kind == "routed" else 0
            totals[first : first + len(own[weight])] = own[weight]
        dist.all_reduce(totals)
        squares, rows = totals.split([inputs, 1], dim=1)
        of_the_layer = squares.sum(0) / rows.sum()
        means[weight.name] = ((squares + _PRIOR_ROWS * of_the_layer) / (rows + _PRIOR_ROWS)).bfloat16().cpu()
    return means


def _add_rows(totals: Tensor, _: Any, inputs: tuple[Tensor, Feed]) -> None:
    x, feed = inputs
    rows = feed.sort(feed.send(x))
    for expert, span in occupied(feed.layout.offsets):
        totals[expert, :-1] += rows[span].double().square().sum(0)
        totals[expert, -1] += span.stop - span.start
