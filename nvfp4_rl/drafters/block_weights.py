"""A block drafter's weights lie end to end in one vector, which is what ranks shard, update and send."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.families.block_drafter import DrafterSpec

_ALIGNMENT = 128  # values, for the GEMMs


class DrafterWeights(NamedTuple):
    values: Tensor
    tokens: Tensor  # for each of its logits, the policy's token

    @classmethod
    def blank(cls, spec: DrafterSpec, device: torch.device | None = None) -> "DrafterWeights":
        values = torch.zeros(sum(_spans(spec)), dtype=torch.bfloat16, device=device)
        return cls(values, torch.arange(spec.draft_vocabulary, device=device))

    @classmethod
    def random(cls, spec: DrafterSpec, seed: int) -> "DrafterWeights":
        """On the host, and from a stream of their own."""
        weights = cls.blank(spec)
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        for name, weight in by_name(spec, weights.values).items():
            if weight.ndim == 1:
                weight.fill_(1.0)
            elif name != "markov_out":  # the bias starts at 0, and large inputs let it move fast
                std = 1.0 if name == "markov_in" else 0.5 * weight.shape[1] ** -0.5
                weight.copy_(torch.randn(weight.shape, generator=generator) * std)
        return weights


def by_name(spec: DrafterSpec, values: Tensor) -> dict[str, Tensor]:
    """Return views of a vector, which may go on beyond the last weight."""
    spans = _spans(spec)
    pieces = zip(spec.weights, values[: sum(spans)].split(spans), strict=True)
    return {weight.name: piece[: weight.size].view(weight.shape) for weight, piece in pieces}


def _spans(spec: DrafterSpec) -> list[int]:
    return [-(-weight.size // _ALIGNMENT) * _ALIGNMENT for weight in spec.weights]
