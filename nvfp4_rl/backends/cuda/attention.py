"""Hopper's attention, for heads of 64 and 128 without a window."""

import math

import torch
from torch import Tensor
from triton import cdiv

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.cuda import launching
from nvfp4_rl.backends.cuda.launching import MOST_SHARED_BYTES, Kernel, TensorMap
from nvfp4_rl.backends.operands import Attended, Sequences, Softmax
from nvfp4_rl.backends.triton.attention import CHUNK, most_rows
from nvfp4_rl.families.mixers import PAGE

HEAD_SIZES = (64, 128)
WARPGROUP_ROWS = 64


def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> Attended:
    result = Attended(q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=torch.float32))
    kernel = _kernel(q, k, sequences, softmax, is_split=False)
    kernel.launch((_row_tiles(q, k, sequences, 2), 1), *_inputs(q, k, v, sequences, softmax), *result, None, None)
    return result


def attend_by_chunks(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> Tensor:
    """For few queries of each sequence, which would leave the card idle. It holds FP32 outputs for every chunk."""
    tokens, heads, size = q.shape
    chunks = cdiv(sequences.most_keys, CHUNK)
    weighted = q.new_empty(chunks, tokens, heads, size, dtype=torch.float32)
    sums = weighted.new_empty(chunks, tokens, heads, 2)
    blocks = min(chunks * _row_tiles(q, k, sequences, 1), launching.processors())
    kernel = _kernel(q, k, sequences, softmax, is_split=True)
    kernel.launch((blocks, 1), *_inputs(q, k, v, sequences, softmax), None, None, weighted, sums)

    out = q.new_empty(q.shape)
    at_once = 20 if chunks <= 20 else 32  # one round for the usual 8k tokens and a prompt, or what the registers hold
    constants = {"HEADS": heads, "SIZE": size, "CHUNK": CHUNK, "SINKS": softmax.sinks is not None, "AT_ONCE": at_once}
    fold = Kernel("attention_fold", tuple(constants.items()), threads=size)
    grid = (sequences.most_queries * heads, len(sequences.queries))
    fold.launch(grid, sequences.query_starts, sequences.key_lengths, tokens, softmax.sinks, weighted, sums, out)
    return out


def _kernel(q: Tensor, k: Tensor, sequences: Sequences, softmax: Softmax, is_split: bool) -> Kernel:
    _, heads, size = q.shape
    warpgroups = 1 if is_split else 2
    is_fp8 = fp8_cache.is_fp8(k)
    # From a BF16 cache, decoding leaves room for the kernels around it.
    shared_bytes = 130 << 10 if is_split and not is_fp8 else MOST_SHARED_BYTES
    threads = 384 if is_fp8 else 128 * (warpgroups + 1)
    constants = {
        "KV_HEADS": k.shape[1],
        "GROUP": heads // k.shape[1],
        "SIZE": size,
        "PAGE": PAGE,
        "CHUNK": CHUNK,
        "PAGED": sequences.pages is not None,
        "SINKS": softmax.sinks is not None,
        "SPLIT": is_split,
        "FEW_ROWS": is_split and most_rows(q, k, sequences) <= 8,
        "WARPGROUPS": warpgroups,
        "THREADS": threads,
        "FP8": is_fp8,
        "BUFFERS": (4 if is_split or is_fp8 else 5) * 128 // size,
        "FP8_BUFFERS": (5 if is_split else 2) * 128 // size if is_fp8 else 1,
        "SHARED_BYTES": shared_bytes,
    }
    return Kernel("attention", tuple(constants.items()), threads, shared_bytes)


def _inputs(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> list[launching.Argument]:
    pages = sequences.pages
    return [
        _in_pieces(k),
        _in_pieces(v),
        q.contiguous(),
        sequences.query_starts,
        sequences.key_lengths,
        sequences.key_starts,
        pages,
        len(sequences.queries),
        0 if pages is None else pages.stride(0),
        softmax.sinks,
        softmax.scale * math.log2(math.e),
        len(q),
    ]


def _in_pieces(cache: Tensor) -> TensorMap:
    if fp8_cache.is_fp8(cache):  # a head's page is one run of bytes
        lines = PAGE * cache.shape[2] // 128
        return TensorMap.of(cache.view(-1, lines, 128), (1, lines, 128))
    return TensorMap.of_panels(cache.view(len(cache), -1), panels=1, rows=PAGE)


def _row_tiles(q: Tensor, k: Tensor, sequences: Sequences, warpgroups: int) -> int:
    kv_heads = k.shape[1]
    rows = (count * q.shape[1] // kv_heads for count in sequences.queries)
    return kv_heads * sum(-(-each // (warpgroups * WARPGROUP_ROWS)) for each in rows)
