"""Drafts from the head for multi-token prediction that GLM-4.5, DeepSeek-V3 and Qwen3.5 ship.

At position p the head takes the policy's last hidden state and token p + 1, and predicts token p + 2. For each further
draft it takes its own output and its last draft, one position on.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.backends.operands import Sequences
from nvfp4_rl.drafters.interface import Anchors, Drafter, Pass, slots_at
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.mtp import head_spec, head_state
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.layer import DecoderLayer
from nvfp4_rl.model.projection import Linear, PackedProjection
from nvfp4_rl.model.vectors import RMSNorm
from nvfp4_rl.precision.plan import resolve_head
from nvfp4_rl.precision.schemes import weighing

type Fill = Callable[[Tensor, Weight, range], None]  # writes a weight to the tensor: of a routed one, these experts


class Head(torch.nn.Module):
    """It shares out its experts as the policy does."""

    def __init__(self, policy: LanguageModel) -> None:
        super().__init__()
        spec, precision = policy.blueprint.spec, policy.blueprint.plan.precision
        self.blueprint = blueprint = replace(policy.blueprint, spec=head_spec(spec), plan=resolve_head(precision, spec))
        self.experts = policy.local_experts()
        self.enorm = RMSNorm(blueprint, "enorm")
        self.hnorm = RMSNorm(blueprint, "hnorm")
        self.eh_proj = Linear(blueprint, "eh_proj")
        self.layer = DecoderLayer(policy.config, blueprint, 1, policy.pg_collection, vp_stage=None)
        self.final_layernorm = RMSNorm(blueprint, "final_layernorm")

    def forward(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], 1))
        output, _ = self.layer(joined[:, None], packed_seq_params=batch)
        return self.final_layernorm(output[:, 0])

    @torch.no_grad()
    def load(self, fill: Fill) -> None:
        for name, choice in self.blueprint.plan.choices.items():
            module: Any = self.get_submodule(name.removesuffix(".weight").replace("decoder.layers.0", "layer"))
            if not isinstance(module, PackedProjection):
                fill(module.weight, choice.weight, self.experts)
                continue
            values = self.blueprint.empty(*module.packed.shape)
            fill(values, choice.weight, self.experts)
            scheme, _ = weighing(module.quantization.weights, profile=None)
            module.packed.load(self.blueprint.backend.quantize(values.flatten(0, 1), scheme, len(values)))


class Mtp(Drafter):
    outputs: Tensor  # [pages, H]: the head's at the last position that it has absorbed in each page

    def __init__(self, policy: LanguageModel, cache_tokens: int, fill: Fill) -> None:
        super().__init__()
        self.head = Head(policy)
        self.head.load(fill)
        blueprint = self.head.blueprint
        self.states = [head_state(blueprint.spec)]
        pages = -(-cache_tokens // PAGE) + 1  # with the scratch page
        self.register_buffer("outputs", blueprint.empty(pages, blueprint.spec.hidden_size).zero_(), persistent=False)
        # Methods, since a module would make the policy's weights a part of this one.
        self._embed = policy.embedding.word_embeddings.forward
        self._logits = policy.logits
        self._logit_temperature = policy.logit_temperature
        self._on_host = [tensor.detach().to("cpu", copy=True) for tensor in self._weights]  # no update brings them

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, values in zip(self._weights, self._on_host, strict=True):
            tensor.copy_(values)

    def propose(self, anchors: Anchors, count: int, states: Sequence[Tensor]) -> Tensor:
        """After a prefix hit the first output may be another's, or NaN. `absorb` overwrites all that comes of it."""
        pages, positions = anchors.pages, anchors.positions
        temperatures = self._logit_temperature(anchors.temperatures)
        starts = torch.arange(len(pages) + 1, dtype=torch.int32, device=pages.device)

        def draw(output: Tensor, after: Tensor) -> Tensor:
            return self.head.blueprint.backend.sample(self._logits(output), temperatures, anchors.seeds, after)

        output = self.outputs[_slots(pages, (positions - 1).clamp_(min=0)) // PAGE]
        drafts = [draw(output, positions)]
        while len(drafts) < count:
            following = positions + 1
            sequences = Sequences(starts, following, [1] * len(pages), pages=pages)
            slots = _slots(pages, positions)
            batch = Batch(drafts[-1], positions, sequences, states=states, slots=slots, fixed_size=True)
            output = self.head(self._embed(batch.tokens), output, batch)
            drafts.append(draw(output, following))
            positions = following
        return torch.stack(drafts, 1)

    def absorb(self, done: Pass, states: Sequence[Tensor]) -> None:
        batch = replace(done.batch, tokens=done.next_tokens, states=states, chosen=None, taps={})
        assert batch.slots is not None
        outputs = self.head(self._embed(batch.tokens), done.hidden, batch)
        self.outputs[batch.slots[done.last_rows] // PAGE] = outputs[done.last_rows]

    @property
    def _weights(self) -> list[Tensor]:
        return [*self.head.parameters(), *self.head.buffers()]


def random_weights(blueprint: Blueprint, seed: int) -> Fill:
    """For a policy that starts at random."""
    generator = torch.Generator(blueprint.device).manual_seed(seed)

    def fill(target: Tensor, weight: Weight, experts: range) -> None:
        if not weight.is_matrix:
            target.fill_(weight.start_value(blueprint.spec.norm_offset))
        else:
            target.normal_(std=blueprint.spec.init_std, generator=generator)

    return fill


def _slots(pages: Tensor, positions: Tensor) -> Tensor:
    return slots_at(pages, positions[:, None])[:, 0]
