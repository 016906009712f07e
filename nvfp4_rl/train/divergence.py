"""The KL divergence of a model from itself with nothing quantized, over the whole vocabulary."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nvfp4_rl.families.weights import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.train.packing import MicroBatch, Sample
from nvfp4_rl.train.passes import Passes, Scores


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # its standard error

    @classmethod
    def ratio(cls, above: Tensor, below: Tensor) -> "Estimate":
        """Of two sums over the same independent groups, such as samples."""
        value = above.sum() / below.sum()
        if len(above) == 1:
            return cls(value.item(), math.inf)
        variance = (above - value * below).square().sum() * len(above) / (len(above) - 1)
        return cls(value.item(), (variance.sqrt() / below.sum()).item())

    def __format__(self, digits: str) -> str:
        return f"{self.value:{digits}} ± {self.error:{digits}}"


class Divergence:
    """It runs the unquantized model once, and compares any number of others with that. Every rank takes part."""

    def __init__(self, model: LanguageModel, passes: Passes, samples: Sequence[Sample]) -> None:
        self._model = model
        self._samples = samples
        self._passes = _Comparing(passes.world, passes.micro_batch_tokens, passes.temperature)
        self.tokens = torch.tensor([sample.scored_count for sample in samples])
        self.sums([choice.weight for choice in model.blueprint.plan.quantized])

    def sums(self, in_bf16: Collection[Weight] = ()) -> Tensor:
        """Return the divergence of the model as it is now, summed over each sample's scored tokens."""
        with self._model.unquantized(in_bf16):
            scores = self._passes.score(self._model, self._samples)
        own = [(number, each["kl"].sum().item()) for number, each in enumerate(scores) if each]
        by_number = dict(self._passes.world.gather(own))
        return torch.tensor([by_number[number] for number in range(len(scores))], dtype=torch.float64)

    def per_token(self, sums: Tensor) -> Estimate:
        return Estimate.ratio(sums, self.tokens)


@dataclass(frozen=True)
class _Comparing(Passes):
    """The first pass over a micro-batch leaves its hidden states, and later ones are scored against those."""

    first_states: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def _scores(self, model: LanguageModel, hidden: Tensor, micro: MicroBatch) -> Scores:
        members = tuple(micro.members)
        if members not in self.first_states or not members:
            self.first_states[members] = hidden.cpu()
            return {"kl": hidden.new_zeros(len(hidden), dtype=torch.float32)}
        divisor = self.temperature * model.blueprint.spec.logit_divisor
        step = max(model.blueprint.backend.logits_at_a_time // model.blueprint.spec.vocabulary, 1)
        parts = []
        for pair in zip(self.first_states[members].to(hidden.device).split(step), hidden.split(step), strict=True):
            first, now = ((model.logits(states) / divisor).log_softmax(1) for states in pair)
            parts.append(torch.kl_div(now, first, log_target=True).sum(1))
        return {"kl": torch.cat(parts)}
