"""The KL divergence of a model from itself with nothing quantized, over the whole vocabulary."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from nvfp4_rl.backends.differentiable import token_kl
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.train.micro_batches import MicroBatchRunner, Scores
from nvfp4_rl.train.packing import MicroBatch
from nvfp4_rl.train.samples import AnySamples, Samples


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
    """Runs the unquantized model once, and compares any number of others with that. Every rank takes part."""

    def __init__(self, model: LanguageModel, runner: MicroBatchRunner, samples: AnySamples) -> None:
        self._model = model
        self._runner = runner
        self._samples = Samples.of(samples)
        self._unquantized: dict[tuple[int, ...], Tensor] = {}  # hidden states, by the members of their micro-batch
        self.tokens = self._samples.loss_tokens
        with model.unquantized():
            runner.score(model, self._samples, self._remember)

    def sums(self, in_bf16: Collection[Weight] = ()) -> Tensor:
        """Return the divergence of the model as it is now, summed over each sample's scored tokens."""
        with self._model.unquantized(in_bf16):
            scores = self._runner.score(self._model, self._samples, self._compare)
        by_number = dict(
            self._runner.world.gather([(number, each["kl"].sum().item()) for number, each in scores.items()])
        )
        return torch.tensor([by_number[number] for number in range(len(self._samples))], dtype=torch.float64)

    def per_token(self, sums: Tensor) -> Estimate:
        return Estimate.ratio(sums, self.tokens)

    def _remember(self, hidden: Tensor, micro: MicroBatch) -> Scores:
        self._unquantized[tuple(micro.members)] = hidden.cpu()
        return {}

    def _compare(self, hidden: Tensor, micro: MicroBatch) -> Scores:
        model = self._model
        unquantized = self._unquantized[tuple(micro.members)].to(hidden.device)
        first, now = (model.prediction(states, self._runner.temperature) for states in (unquantized, hidden))
        return {"kl": token_kl(model.blueprint.backend, first, now)}
