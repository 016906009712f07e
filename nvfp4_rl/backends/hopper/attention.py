"""Our kernel for the forward, and PyTorch's FlashAttention for the backward.

`aten._flash_attention_backward` is private to PyTorch, and is called only here. No public function takes another
kernel's output and log-sum. `tests/test_private_apis.py` notices when it changes.
"""

from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.backends.hopper.tiles import BUSY_PROGRAMS, attention_tile
from nvfp4_rl.backends.operands import Sequences
from nvfp4_rl.backends.triton.attention import attend, most_rows

_MOST_SPLITS = 8


def attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, may_split_keys: bool) -> Tensor:
    if sequences.pages is None:
        return _Attention.apply(q, k, v, sequences, scale)
    splits = 1
    # Few long sequences leave most of the card idle unless their keys are split, which changes the bits.
    if may_split_keys and sequences.most_queries == 1:
        programs = len(sequences.lengths) * k.shape[1]
        room = min(max(BUSY_PROGRAMS // programs, 1), _MOST_SPLITS)
        splits = 1 << (room.bit_length() - 1)
    return _launch(q, k, v, sequences, scale, splits)[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Tensor:
        out, log_sum = _launch(q, k, v, sequences, scale, 1)
        ctx.save_for_backward(q, k, v, out, log_sum[0])
        ctx.sequences = sequences
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum = ctx.saved_tensors
        grads = torch.ops.aten._flash_attention_backward(
            grad_out=grad.contiguous(),
            query=q,
            key=k,
            value=v,
            out=out,
            logsumexp=log_sum,
            cum_seq_q=ctx.sequences.starts,
            cum_seq_k=ctx.sequences.starts,
            max_q=ctx.sequences.most_queries,
            max_k=ctx.sequences.most_queries,
            dropout_p=0.0,
            is_causal=True,
            rng_state=grad.new_zeros(2, dtype=torch.uint64),  # only dropout reads it
            unused=grad.new_empty(0),
            scale=ctx.scale,
        )
        return *grads, None, None


def _launch(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, splits: int) -> tuple[Tensor, Tensor]:
    tile = attention_tile(most_rows(q, k, sequences), programs=len(sequences.lengths) * k.shape[1] * splits)
    return attend(q, k, v, sequences, scale, splits, tile)
