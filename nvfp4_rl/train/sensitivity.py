"""How much quantizing each expert projection harms the policy, from one forward and one backward pass.

Quantizing a projection moves its output rows by `delta`. To second order, that moves the policy by a KL
divergence of `E[(g . delta)^2] / 2`, where `g` is the gradient of the log-probability of tokens that the policy
itself sampled. Rows are taken to err independently, and changes of routing are not seen.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.distributed.dispatch import Feed
from nvfp4_rl.families.weights import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import QuantizedProjection
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes


def harm_by_projection(model: LanguageModel, passes: Passes, samples: Sequence[Sample]) -> dict[Weight, float]:
    """Return the KL divergence per sampled token that each quantized projection of a frozen `model` adds."""
    weights = [choice.weight for choice in model.blueprint.plan.quantized]
    totals = torch.zeros(len(weights), dtype=torch.float64, device=model.blueprint.device)
    hooks = [
        module.register_forward_hook(partial(_watch, totals[weights.index(weight)]))
        for weight, module in model.named_weights()
        if weight in weights
    ]
    if model.pre_process:  # no weight needs a gradient, so the activations must ask for one
        hooks.append(model.embedding.register_forward_hook(lambda _, __, embedded: embedded.requires_grad_()))
    passes.backward(model, samples, lambda scores, _: (scores["logprobs"].sum(), {}))
    for hook in hooks:
        hook.remove()
    dist.all_reduce(totals)
    return dict(zip(weights, (totals / sum(sample.scored_count for sample in samples)).tolist(), strict=True))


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
