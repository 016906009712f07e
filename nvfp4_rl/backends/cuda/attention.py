"""Hopper's attention, for heads of 64 and 128 without a window."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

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
    rows = 2 * WARPGROUP_ROWS
    blocks = _row_tiles(q, k, sequences, rows), 1
    inputs = _in_pieces(k), _in_pieces(v), *_inputs(q, sequences, softmax)
    _kernel(q, k, sequences, softmax, rows, is_split=False).launch(blocks, *inputs, softmax.sinks, *result, None, None)
    return result


def attend_by_chunks(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> Tensor:
    """For few queries of each sequence, which would leave the card idle. It holds FP32 outputs for every chunk."""
    tokens, heads, size = q.shape
    chunks = cdiv(sequences.most_keys, CHUNK)
    weighted = q.new_empty(chunks, tokens, heads, size, dtype=torch.float32)
    sums = weighted.new_empty(chunks, tokens, heads, 2)
    is_fp8, inputs = fp8_cache.is_fp8(k), _inputs(q, sequences, softmax)
    rows = min(max(next_power_of_2(most_rows(q, k, sequences)), 16), WARPGROUP_ROWS) if is_fp8 else WARPGROUP_ROWS
    blocks = min(chunks * _row_tiles(q, k, sequences, rows), launching.processors()), 1
    if is_fp8:
        caches = (_in_pieces(cache)._replace(is_swizzled=True) for cache in (k, v))
        _fp8_chunks_kernel(q, k, sequences, softmax, rows).launch(blocks, *caches, *inputs, weighted, sums)
    else:
        kernel = _kernel(q, k, sequences, softmax, rows, is_split=True)
        kernel.launch(blocks, _in_pieces(k), _in_pieces(v), *inputs, softmax.sinks, None, None, weighted, sums)

    out = q.new_empty(q.shape)
    at_once = 20 if chunks <= 20 else 32  # one round for the usual 8k tokens and a prompt, or what the registers hold
    constants = {"HEADS": heads, "SIZE": size, "CHUNK": CHUNK, "SINKS": softmax.sinks is not None, "AT_ONCE": at_once}
    fold = Kernel("attention_fold", tuple(constants.items()), threads=size)
    grid = (sequences.most_queries * heads, len(sequences.queries))
    fold.launch(grid, sequences.query_starts, sequences.key_lengths, tokens, softmax.sinks, weighted, sums, out)
    return out


def _kernel(q: Tensor, k: Tensor, sequences: Sequences, softmax: Softmax, rows: int, is_split: bool) -> Kernel:
    size = q.shape[2]
    is_fp8 = fp8_cache.is_fp8(k)
    shared_bytes = 130 << 10 if is_split else MOST_SHARED_BYTES  # decoding leaves room for the kernels around it
    threads = 128 * (rows // WARPGROUP_ROWS + 1)
    constants = _shapes(q, k, sequences, softmax, rows, is_split) | {
        "THREADS": threads,
        "BUFFERS": (4 if is_split or is_fp8 else 5) * 128 // size,
        "FP8_BUFFERS": 2 * 128 // size if is_fp8 else 1,
        "SHARED_BYTES": shared_bytes,
    }
    return Kernel("attention", tuple(constants.items()), threads, shared_bytes)


def _fp8_chunks_kernel(q: Tensor, k: Tensor, sequences: Sequences, softmax: Softmax, rows: int) -> Kernel:
    teams = WARPGROUP_ROWS // rows
    buffers = (12 if q.shape[2] == 128 else 20) // teams
    constants = _shapes(q, k, sequences, softmax, rows, is_split=True)
    constants |= {"BUFFERS": buffers, "SHARED_BYTES": MOST_SHARED_BYTES}
    return Kernel("attention_fp8_chunks", tuple(constants.items()), 32 * (4 + teams), MOST_SHARED_BYTES)


def _shapes(q: Tensor, k: Tensor, sequences: Sequences, softmax: Softmax, rows: int, is_split: bool) -> dict[str, int]:
    return {
        "KV_HEADS": k.shape[1],
        "GROUP": q.shape[1] // k.shape[1],
        "SIZE": q.shape[2],
        "PAGE": PAGE,
        "CHUNK": CHUNK,
        "ROWS": rows,
        "PAGED": sequences.pages is not None,
        "SINKS": softmax.sinks is not None,
        "SPLIT": is_split,
        "FEW_ROWS": is_split and most_rows(q, k, sequences) <= 8,
        "FP8": fp8_cache.is_fp8(k),
    }


def _inputs(q: Tensor, sequences: Sequences, softmax: Softmax) -> list[launching.Argument]:
    pages = sequences.pages
    return [
        q.contiguous(),
        sequences.query_starts,
        sequences.key_lengths,
        sequences.key_starts,
        pages,
        len(sequences.queries),
        0 if pages is None else pages.stride(0),
        softmax.scale * math.log2(math.e),
        len(q),
    ]


def _in_pieces(cache: Tensor) -> TensorMap:
    if fp8_cache.is_fp8(cache):  # a head's page is one run of bytes
        lines = PAGE * cache.shape[2] // 128
        return TensorMap.of(cache.view(-1, lines, 128), (1, lines, 128))
    return TensorMap.of_panels(cache.view(len(cache), -1), panels=1, rows=PAGE)


def _row_tiles(q: Tensor, k: Tensor, sequences: Sequences, rows: int) -> int:
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    return kv_heads * sum(-(-count * group // rows) for count in sequences.queries)
