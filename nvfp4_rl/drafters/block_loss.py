"""What a block drafter learns from the trainer's forward pass.

Each draft's distribution q is drawn towards the policy's p. Their total variation, 1 - sum(min(p, q)), is about the
chance of a rejection. Its gradient vanishes while q is far off, so some of KL(p, q) is added.

Axes: A anchors, N drafts of each, T tokens of context.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from nvfp4_rl.drafters.block_network import BlockNetwork

_KL_SHARE = 0.25
_DECAY = 0.75  # from draft to draft: a later one counts only if all before it are accepted
_LOGITS_SHARE = 4  # of the back end's `logits_at_a_time`, since autograd holds several copies
# Not cuDNN's, which plans anew for each shape.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Lesson(NamedTuple):
    """Sequences that the policy has run, end to end. The last may be cut short."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    taps: list[Tensor]  # each [T, H]
    hidden: Tensor  # [T, H]: after the policy's last norm
    is_scored: Tensor  # [T]: whether the policy drew the token that follows
    anchors: Tensor  # [A]: rows


class Teacher(NamedTuple):
    embeddings: Tensor
    head: Tensor
    temperature: float  # that divides the logits


@dataclass(frozen=True)
class BlockLoss:
    network: BlockNetwork
    tokens: Tensor  # as in `DrafterWeights`
    teacher: Teacher

    def backward(self, lesson: Lesson) -> Tensor:
        """Add the gradient of the weighted sum of the drafts' losses. Return that sum, and the sum of the weights."""
        rows, weights = (each.flatten() for each in _drafted_rows(lesson, self.network.spec.most_drafts))
        hidden = self.hidden_states(lesson).flatten(0, 1)
        # The logits exist a chunk at a time, and the layers' backward runs once.
        cut = hidden.detach().requires_grad_()
        step = max(self.network.backend.logits_at_a_time // _LOGITS_SHARE // len(self.teacher.head), 1)
        total = weights.new_zeros(())
        for chunk in (slice(start, start + step) for start in range(0, len(rows), step)):
            loss = self._losses(cut[chunk], lesson.tokens[rows[chunk]], lesson.hidden[rows[chunk]]) @ weights[chunk]
            loss.backward()
            total += loss.detach()
        hidden.backward(cut.grad)
        return torch.stack([total, weights.sum()])

    def hidden_states(self, lesson: Lesson) -> Tensor:
        """Return `[A, N, H]`. Each block sees its sequence up to its anchor, and itself."""
        network = self.network
        spec, backend = network.spec, network.backend
        context = network.context(lesson.taps, network.context_projection()).unbind()
        steps = torch.arange(spec.block_size, dtype=torch.int32, device=backend.device)
        positions = (lesson.positions[lesson.anchors, None] + steps).clamp(max=network.max_positions - 1).flatten()
        visible = {window: self._visible(lesson, window) for window in dict.fromkeys(spec.windows)}

        def attend(layer: int, qkv: Tensor) -> Tensor:
            rotary = network.rotary(layer)
            _, *earlier = backend.split_heads(context[layer], lesson.positions, rotary)
            q, *own = backend.split_heads(qkv, positions, rotary)
            # PyTorch's fused kernel takes a mask only if there are as many keys' heads as queries'.
            group = spec.attention.heads // spec.attention.kv_heads
            k, v = (torch.cat(parts).repeat_interleave(group, 1) for parts in zip(earlier, own, strict=True))
            q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
            with sdpa_kernel(_ATTENTION_KERNELS):
                out = scaled_dot_product_attention(q, k, v, visible[spec.windows[layer]], scale=spec.attention.scale)
            return out[0].transpose(0, 1).flatten(1)

        return network.blocks(lesson.tokens[lesson.anchors], self.teacher.embeddings, attend)

    def _visible(self, lesson: Lesson, window: int | None) -> Tensor:
        """Return the mask from the blocks' rows to the context, followed by those rows."""
        spec, device = self.network.spec, lesson.tokens.device
        ends = lesson.anchors[:, None]
        starts = ends - lesson.positions[ends].clamp(max=window or self.network.max_positions)
        keys = torch.arange(len(lesson.tokens), device=device)
        context = ((starts <= keys) & (keys < ends)).repeat_interleave(spec.block_size, 0)
        blocks = torch.arange(len(context), device=device) // spec.block_size
        own = blocks[:, None] == blocks
        return torch.cat([context, own.tril() if window and spec.windows_are_causal else own], 1)

    def _losses(self, hidden: Tensor, previous: Tensor, policys_hidden: Tensor) -> Tensor:
        network, (_, head, temperature) = self.network, self.teacher
        log_p = network.backend.matmul(policys_hidden, head, torch.float32).div_(temperature).log_softmax(1)
        if network.spec.has_own_head:
            log_p = log_p.index_select(1, self.tokens)
        p = log_p.exp()
        log_q = (network.after(previous, network.logits(hidden, head)) / temperature).log_softmax(1)
        total_variation = 1 - log_q.exp().clamp(max=p).sum(1)
        return (1 - _KL_SHARE) * total_variation + _KL_SHARE * (p * (log_p - log_q)).sum(1)


def _drafted_rows(lesson: Lesson, drafts: int) -> tuple[Tensor, Tensor]:
    """Return `[A, N]`: the row in which the policy predicts each draft's token, and its weight, 0 beyond the reply."""
    steps = torch.arange(drafts, device=lesson.anchors.device)
    rows = (lesson.anchors[:, None] + steps).clamp(max=len(lesson.tokens) - 1)
    goes_on = lesson.is_scored[rows] & (lesson.positions[rows] == lesson.positions[rows[:, :1]] + steps)
    return rows, goes_on.cumprod(1) * _DECAY**steps
