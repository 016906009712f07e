"""The block drafter's arithmetic, which sampler and trainer share. Each brings its own attention.

No layer runs on the context. Every layer projects its keys and values from one mix of the policy's hidden states.

Axes: T tokens of context, R rows of blocks, L layers, V key/value heads, G query heads for each, D head size.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding

from nvfp4_rl.backends.differentiable import linear, swiglu
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.operands import Rotary, Scaled, rotary_table
from nvfp4_rl.families.block_drafter import DrafterSpec

Attend = Callable[[int, Tensor], Tensor]  # from a layer's number and its [R, V, G + 2, D] projection, to [R, V * G * D]


@dataclass(frozen=True)
class BlockNetwork:
    spec: DrafterSpec
    backend: Backend
    max_positions: int
    weights: Mapping[str, Tensor]

    def rotary(self, layer: int) -> Rotary:
        size = self.spec.attention.head_size
        table = rotary_table(self.max_positions, size, self.spec.rope, self.backend.device)
        q_norm, k_norm = (self.weights[f"{layer}.{part}_layernorm"] for part in "qk")
        return Rotary(table, size, q_norm, k_norm, self.spec.norm_eps)

    def context_projection(self) -> Tensor:
        """Return the rows of all layers' fused projections that give keys and values, as one matrix."""
        heads = self.spec.attention
        layers = (self.weights[f"{layer}.linear_qkv"] for layer in range(len(self.spec.windows)))
        rows = [each.unflatten(0, (heads.kv_heads, -1, heads.head_size))[:, -2:] for each in layers]
        return torch.cat(rows).flatten(0, 2)

    def context(self, taps: list[Tensor], projection: Tensor) -> Tensor:
        """Return `[L, T, V, 2, D]`: for each layer, a fused projection that has no queries."""
        heads = self.spec.attention
        mixed = self._norm("context_norm", self._linear("context", torch.cat(taps, 1)))
        projected = linear(self.backend, mixed, projection).unflatten(1, (-1, heads.kv_heads, 2, heads.head_size))
        return projected.transpose(0, 1).contiguous()

    def blocks(self, anchors: Tensor, embeddings: Tensor, attend: Attend) -> Tensor:
        """Return `[anchors, most drafts, H]`: the hidden states that predict the tokens after each anchor."""
        spec, heads = self.spec, self.spec.attention
        tokens = torch.nn.functional.pad(anchors[:, None], (0, spec.block_size - 1), value=spec.mask_token)
        x = embeddings.index_select(0, tokens.flatten())
        for layer in range(len(spec.windows)):
            qkv = self._linear(f"{layer}.linear_qkv", self._norm(f"{layer}.attention_norm", x))
            attended = attend(layer, qkv.unflatten(1, (heads.kv_heads, -1, heads.head_size)))
            x = self._linear(f"{layer}.linear_proj", attended, onto=x)
            gate_up = self._linear(f"{layer}.gate_up", self._norm(f"{layer}.mlp_norm", x))
            x = self._linear(f"{layer}.down", swiglu(self.backend, Scaled(gate_up)), onto=x)
        return self._norm("final_norm", x).unflatten(0, (-1, spec.block_size))[:, spec.first_draft :]

    def logits(self, hidden: Tensor, policys_head: Tensor) -> Tensor:
        """Return FP32 logits over the draft vocabulary."""
        return linear(self.backend, hidden, self.weights.get("head", policys_head), torch.float32)

    def after(self, previous: Tensor, logits: Tensor) -> Tensor:
        """Add what the Markov head makes of the token before each."""
        if not self.spec.markov_rank:
            return logits
        narrow = embedding(previous, self.weights["markov_in"])
        return linear(self.backend, narrow, self.weights["markov_out"], torch.float32, onto=logits)

    def _linear(self, name: str, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return linear(self.backend, x, self.weights[name], onto=onto)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weights[name], self.spec.norm_eps)
