"""Hopper's attention, for heads of 64 and 128."""

import math

import torch
from torch import Tensor
from triton import cdiv

from nvfp4_rl.backends.cuda import launching
from nvfp4_rl.backends.cuda.launching import MOST_SHARED_BYTES, Kernel, TensorMap
from nvfp4_rl.backends.operands import Attended, Sequences
from nvfp4_rl.backends.triton.attention import CHUNK, most_rows
from nvfp4_rl.families.mixers import PAGE

HEAD_SIZES = (64, 128)
TUNE = {"split_buffers": 3, "blocks": 1}


def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
    result = Attended(torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32))
    _launch(q, k, v, sequences, scale, 1, *result, None, None)
    return result


def attend_by_chunks(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Tensor:
    """For few queries of each sequence, which would leave the card idle. It holds FP32 outputs for every chunk."""
    tokens, heads, size = q.shape
    chunks = cdiv(sequences.most_keys, CHUNK)
    weighted = q.new_empty(chunks, tokens, heads, size, dtype=torch.float32)
    sums = weighted.new_empty(chunks, tokens, heads, 2)
    _launch(q, k, v, sequences, scale, chunks, None, None, weighted, sums)
    out = torch.empty_like(q)
    fold = Kernel("attention_fold", (("HEADS", heads), ("SIZE", size), ("CHUNK", CHUNK), ("AT_ONCE", 17 if chunks <= 17 else 32), ("EARLY", launching.TUNE["EARLY"])), threads=size)
    blocks = (sequences.most_queries * heads, len(sequences.queries))
    fold.launch(blocks, sequences.query_starts, sequences.key_lengths, tokens, weighted, sums, out)
    return out


def _launch(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, chunks: int, *outputs: Tensor | None
) -> None:
    tokens, heads, size = q.shape
    kv_heads = k.shape[1]
    pages = sequences.pages
    is_split = outputs[0] is None
    warpgroups = 1 if is_split else 2
    shared_bytes = (32 * TUNE["split_buffers"] + 2) << 10 if is_split else MOST_SHARED_BYTES  # with room for the fold to start beside it
    constants = {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "SIZE": size,
        "PAGE": PAGE,
        "CHUNK": CHUNK,
        "PAGED": pages is not None,
        "SPLIT": is_split,
        "WARPGROUPS": warpgroups,
        "BUFFERS": TUNE["split_buffers"] if is_split else 5,
        "SHARED_BYTES": shared_bytes,
        "FEW_ROWS": is_split and most_rows(q, k, sequences) <= 8,
        "EARLY": launching.TUNE["EARLY"],
    }
    count = len(sequences.queries)
    tasks = kv_heads * chunks * sum(cdiv(each * heads // kv_heads, 64 * warpgroups) for each in sequences.queries)
    Kernel("attention", tuple(constants.items()), 128 * (warpgroups + 1), shared_bytes).launch(
        (min(tasks, TUNE["blocks"] * launching.processors()) if is_split else tasks, 1),
        *(TensorMap.of_panels(each.flatten(1), panels=1, rows=PAGE) for each in (k, v)),
        q.contiguous(),
        sequences.query_starts,
        sequences.key_lengths,
        sequences.key_starts,
        pages,
        count,
        0 if pages is None else pages.stride(0),
        scale * math.log2(math.e),
        *outputs,
        tokens,
    )
