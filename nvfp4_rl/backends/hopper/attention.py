"""Our kernel for the forward. The backward is cuDNN's for long sequences, and FlashAttention's for short ones.

Both backwards are private to PyTorch, and are called only here: no public function takes another kernel's output and
log-sum. `tests/test_private_apis.py` notices when they change.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_rl.backends.hopper.tiles import attention_shares, attention_tile, latent_tiles
from nvfp4_rl.backends.operands import Attended, Sequences
from nvfp4_rl.backends.triton.attention import attend, attend_in_shares, most_chunks, most_rows
from nvfp4_rl.backends.triton.latent_attention import attend_to_latents

_CUDNN_MEAN_LENGTH = 2048  # cuDNN takes one sequence at a time, and a shorter one leaves the card idle
_CUDNN_BUCKET = 512  # it builds a plan for each new length


def attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Tensor:
    if sequences.pages is None:
        return _Attention.apply(q, k, v, sequences, scale)
    programs = len(sequences.lengths) * k.shape[1]
    shares = attention_shares(programs, most_chunks(sequences.pages)) if sequences.most_queries == 1 else 1
    tile = attention_tile(most_rows(q, k, sequences), programs, shares)
    if shares > 1:
        return attend_in_shares(q, k, v, sequences, scale, tile, shares)
    return attend(q, k, v, sequences, scale, tile)[0]


def latent_attention(q: Tensor, latents: Tensor, rank: int, sequences: Sequences, scale: float) -> Attended:
    return attend_to_latents(q, latents, rank, sequences, scale, latent_tiles(len(q), q.shape[1], rank))


def attention_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, sequences: Sequences, scale: float
) -> Sequence[Tensor]:
    """FlashAttention takes one size for all, and columns of zeros change nothing."""
    assert result.log_sum is not None
    size = max(q.shape[2], v.shape[2])
    padded = [x if x.shape[2] == size else pad(x, (0, size - x.shape[2])) for x in (grad, q, k, v, result.values)]
    grads = _flash_backward([x.contiguous() for x in padded], result.log_sum, sequences, scale)
    return [each[..., : x.shape[2]] for each, x in zip(grads, (q, k, v), strict=True)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Tensor:
        tile = attention_tile(most_rows(q, k, sequences), len(sequences.lengths) * k.shape[1])
        out, log_sum = attend(q, k, v, sequences, scale, tile)
        ctx.save_for_backward(q, k, v, out, log_sum)
        ctx.sequences = sequences
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum = ctx.saved_tensors
        tensors = (grad.contiguous(), q, k, v, out)
        counts = ctx.sequences.queries
        if len(q) < _CUDNN_MEAN_LENGTH * len(counts):
            return *_flash_backward(tensors, log_sum, ctx.sequences, ctx.scale), None, None
        pieces = zip(*(tensor.split(counts) for tensor in (*tensors, log_sum.T)), strict=True)
        grads = [_cudnn_backward(piece, ctx.scale) for piece in pieces]
        joined = grads[0] if len(grads) == 1 else [torch.cat(parts) for parts in zip(*grads, strict=True)]
        return *joined, None, None


def _flash_backward(tensors: Sequence[Tensor], log_sum: Tensor, sequences: Sequences, scale: float) -> list[Tensor]:
    grad, q, k, v, out = tensors
    return torch.ops.aten._flash_attention_backward(
        grad_out=grad,
        query=q,
        key=k,
        value=v,
        out=out,
        logsumexp=log_sum,
        cum_seq_q=sequences.starts,
        cum_seq_k=sequences.starts,
        max_q=sequences.most_queries,
        max_k=sequences.most_queries,
        dropout_p=0.0,
        is_causal=True,
        rng_state=grad.new_zeros(2, dtype=torch.uint64),  # only dropout reads it
        unused=grad.new_empty(0),
        scale=scale,
    )


def _cudnn_backward(one_sequence: Sequence[Tensor], scale: float) -> list[Tensor]:
    """Tokens of zeros at the end change nothing: no real query sees them, and their own gradient is 0.

    The operation that takes packed sequences returns NaN in PyTorch 2.11.
    """
    length = len(one_sequence[0])
    padding = -length % _CUDNN_BUCKET
    if padding:
        one_sequence = [torch.cat([x, x.new_zeros(padding, *x.shape[1:])]) for x in one_sequence]
    grad, q, k, v, out, log_sum = (x.transpose(0, 1)[None] for x in one_sequence)
    no_dropout = grad.new_empty((), dtype=torch.int64)
    grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad_out=grad,
        query=q,
        key=k,
        value=v,
        out=out,
        logsumexp=log_sum.contiguous()[..., None],
        philox_seed=no_dropout,
        philox_offset=no_dropout,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=length + padding,
        max_k=length + padding,
        dropout_p=0.0,
        is_causal=True,
        scale=scale,
    )
    return [each[0].transpose(0, 1)[:length] for each in grads]
