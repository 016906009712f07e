"""FlashAttention's and cuDNN's backward, for the output of our own forward.

Both are private to PyTorch, and are called only here: no public function takes another kernel's output and log-sum.
`tests/test_private_apis.py` notices when they change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_rl.backends.operands import Attended, Sequences, Softmax

# cuDNN builds a plan for each new length. Keep this a multiple of 128: by public reports, at other lengths its backward
# on Hopper can return NaN for a row whose log-sum is below -88.7, and real models have such rows.
_CUDNN_BUCKET = 512


def flash_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, sequences: Sequences, softmax: Softmax
) -> Sequence[Tensor]:
    """Run FlashAttention's. It takes one head size for all, and columns of zeros change nothing."""
    assert result.log_sum is not None
    size = max(q.shape[2], v.shape[2])
    padded = [x if x.shape[2] == size else pad(x, (0, size - x.shape[2])) for x in (grad, q, k, v, result.values)]
    grads = _flash_backward([x.contiguous() for x in padded], result.log_sum, sequences, softmax)
    return [each[..., : x.shape[2]] for each, x in zip(grads, (q, k, v), strict=True)] + _of_sinks(
        grad, result, softmax
    )


def cudnn_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, sequences: Sequences, softmax: Softmax
) -> Sequence[Tensor]:
    """Run cuDNN's, which takes one sequence at a time, with a query for every key."""
    assert result.log_sum is not None
    tensors = [*(x.contiguous() for x in (grad, q, k, v, result.values)), result.log_sum.T]
    pieces = zip(*(tensor.split(list(sequences.queries)) for tensor in tensors), strict=True)
    grads = [_cudnn_backward(piece, softmax.scale) for piece in pieces]
    joined = grads[0] if len(grads) == 1 else [torch.cat(parts) for parts in zip(*grads, strict=True)]
    return joined + _of_sinks(grad, result, softmax)


def _of_sinks(grad: Tensor, result: Attended, softmax: Softmax) -> list[Tensor]:
    """A sink is part of the log-sum, which is all that the other gradients need of it."""
    if softmax.sinks is None:
        return []
    assert result.log_sum is not None
    along = (grad * result.values).sum(2, dtype=torch.float32)
    return [-((softmax.sinks[:, None] - result.log_sum).exp() * along.T).sum(1).to(softmax.sinks.dtype)]


def _flash_backward(tensors: Sequence[Tensor], log_sum: Tensor, sequences: Sequences, softmax: Softmax) -> list[Tensor]:
    grad, q, k, v, out = tensors
    return torch.ops.aten._flash_attention_backward(
        grad_out=grad,
        query=q,
        key=k,
        value=v,
        out=out,
        logsumexp=log_sum,
        cum_seq_q=sequences.query_starts,
        cum_seq_k=sequences.key_starts,
        max_q=sequences.most_queries,
        max_k=sequences.most_keys,
        dropout_p=0.0,
        is_causal=True,  # with the last query at the last key
        rng_state=grad.new_zeros(2, dtype=torch.uint64),  # only dropout reads it
        unused=grad.new_empty(0),
        scale=softmax.scale,
        window_size_left=None if softmax.window is None else softmax.window - 1,
        window_size_right=None if softmax.window is None else 0,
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
