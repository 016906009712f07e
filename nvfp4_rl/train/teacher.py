"""On-policy distillation: the policy's KL divergence from a teacher, at every token that the policy sampled."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nvfp4_rl.backends.differentiable import token_kl
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.train.micro_batches import Scores
from nvfp4_rl.train.packing import MicroBatch
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Samples

_COLUMN = "teacher"


@dataclass(frozen=True)
class Teacher:
    """Samples carry its last hidden states: with its head they give the whole distribution, in far less memory.

    If `model` is the policy's own, the teacher is that model as it began, with nothing quantized.
    """

    policy: Policy
    model: LanguageModel

    def read(self, samples: Samples) -> None:
        """Give the samples the column that `kl` needs. Every rank must call this."""
        model = self.model
        bare = samples.bare()
        last_token = model.blueprint.spec.vocabulary - 1  # the policy may draw an id that only pads its vocabulary
        bare.own.update({n: replace(each, tokens=each.tokens.clip(max=last_token)) for n, each in bare.own.items()})
        self.policy.pause_sampling()
        with model.as_it_began(), model.unquantized() if model is self.policy.model else nullcontext():
            scores = self.policy.score(bare, model, _hidden_states)
        for number, own in scores.items():
            samples.own[number].columns |= {name: values for name, values in own.items() if name == _COLUMN}

    def kl(self, hidden: Tensor, micro: MicroBatch) -> Tensor:
        """Return KL(policy || teacher) for each token, from the policy's `hidden` states."""
        student, temperature = self.policy.model, self.policy.trainer.runner.temperature
        taught = self.model.prediction(micro.columns[_COLUMN].view(torch.bfloat16), temperature)
        return token_kl(student.blueprint.backend.fastest, student.prediction(hidden, temperature), taught)

    def mean_kl(self, samples: Samples) -> float:
        self.read(samples)
        return self.policy.mean(samples, "kl", lambda hidden, micro: {"kl": self.kl(hidden, micro)})


def _hidden_states(hidden: Tensor, micro: MicroBatch) -> Scores:
    return {_COLUMN: hidden.view(torch.int16)}  # columns pass through NumPy, which has no BF16
