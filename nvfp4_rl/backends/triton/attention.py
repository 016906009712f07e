"""Causal attention over packed sequences, with the same bits in training, prefill and decode.

One kernel serves all three. A query walks its keys in tiles that begin at multiples of `PAGE`, so it meets
the same tiles in the same order wherever it is computed. The softmax's denominator is summed by the tensor
cores too, since the order of `tl.sum` would depend on the shape of the query tile.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import PAGE, Sequences


class AttentionTile(NamedTuple):
    rows: int
    warps: int
    buffers: int  # tiles that are read at a time, which Triton calls `num_stages`


def most_rows(q: Tensor, k: Tensor, sequences: Sequences) -> int:
    """Return the most rows that one sequence has for one key/value head. A row is one query head of one token."""
    return sequences.most_queries * (q.shape[1] // k.shape[1])


def attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, splits: int, tile: AttentionTile
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log of the softmax's denominator for each of the `splits` of the keys."""
    tokens, heads, size = q.shape
    kv_heads = k.shape[1]
    pages = sequences.pages
    rows = most_rows(q, k, sequences)
    parts = q.new_empty(splits, *q.shape, dtype=q.dtype if splits == 1 else torch.float32)
    log_sum = q.new_empty(splits, heads, tokens, dtype=torch.float32)
    _attention_kernel[(triton.cdiv(rows, tile.rows) * kv_heads, len(sequences.lengths), splits)](
        q_ptr=q,
        k_ptr=k,
        v_ptr=v,
        starts_ptr=sequences.starts,
        lengths_ptr=sequences.lengths,
        pages_ptr=pages,
        out_ptr=parts,
        log_sum_ptr=log_sum,
        scale=scale * math.log2(math.e),
        tokens=tokens,
        pages_stride=0 if pages is None else pages.stride(0),
        KV_HEADS=kv_heads,
        QUERIES=heads // kv_heads,
        SIZE=size,
        ROWS=tile.rows,
        KEYS=PAGE,
        num_warps=tile.warps,
        num_stages=tile.buffers,
        enable_fp_fusion=False,
    )
    if splits == 1:
        return parts[0], log_sum
    out = torch.empty_like(q)
    _merge_kernel[(tokens, heads)](
        parts_ptr=parts, log_sum_ptr=log_sum, out_ptr=out, SPLITS=splits, SIZE=size, num_warps=1
    )
    return out, log_sum


@triton.jit(
    do_not_specialize=["tokens", "pages_stride"],
    do_not_specialize_on_alignment=["starts_ptr", "lengths_ptr", "pages_ptr"],
)
def _attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    pages_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A row is one query head of one token. A program's rows share a key/value head."""
    kv_head = tl.program_id(0) % KV_HEADS
    sequence = tl.program_id(1)
    split = tl.program_id(2)
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS * ROWS  # the longest work starts first
    start = tl.load(starts_ptr + sequence)
    length = tl.load(lengths_ptr + sequence)
    count = tl.load(starts_ptr + sequence + 1) - start
    if first_row >= count * QUERIES:
        return
    row = first_row + tl.arange(0, ROWS)
    query = tl.minimum(row // QUERIES, count - 1)
    head = kv_head * QUERIES + row % QUERIES
    position = length - count + query
    column = tl.arange(0, SIZE)
    q_index = ((start + query).to(tl.int64) * (KV_HEADS * QUERIES) + head)[:, None] * SIZE + column
    q = tl.load(q_ptr + q_index)

    # Tiles up to `diagonal` are visible to every row and need no mask.
    diagonal = (length - count + first_row // QUERIES + 1) // KEYS
    tiles = (length - count + tl.minimum((first_row + ROWS - 1) // QUERIES, count - 1)) // KEYS + 1
    share = tl.cdiv(tiles, tl.num_programs(2))
    begin, end = split * share, tl.minimum((split + 1) * share, tiles)
    kv_index = (tl.arange(0, KEYS)[:, None] * KV_HEADS + kv_head) * SIZE + column
    ones = tl.full((KEYS, 16), 1.0, q.dtype)
    highest = tl.full((ROWS,), -float("inf"), tl.float32)
    weighted = tl.zeros((ROWS, SIZE), tl.float32)
    total = tl.zeros((ROWS, 16), tl.float32)
    for masked in tl.static_range(2):
        for tile in range(
            tl.maximum(begin, diagonal) if masked else begin, end if masked else tl.minimum(end, diagonal)
        ):
            slot = (
                start + tile * KEYS if pages_ptr is None else tl.load(pages_ptr + sequence * pages_stride + tile) * KEYS
            )
            offset = slot.to(tl.int64) * (KV_HEADS * SIZE)
            if masked:
                key = tile * KEYS + tl.arange(0, KEYS)
                k = tl.load(k_ptr + offset + kv_index, (key < length)[:, None], 0.0)
                v = tl.load(v_ptr + offset + kv_index, (key < length)[:, None], 0.0)
                scores = tl.where(key <= position[:, None], tl.dot(q, tl.trans(k)), -float("inf"))
            else:
                k, v = tl.load(k_ptr + offset + kv_index), tl.load(v_ptr + offset + kv_index)
                scores = tl.dot(q, tl.trans(k))
            new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
            weights = tl.exp2(tl.fma(scores, scale, -new_highest[:, None])).to(v.dtype)
            decay = tl.exp2(highest - new_highest)[:, None]
            weighted = tl.dot(weights, v, weighted * decay)
            total = tl.dot(weights, ones, total * decay)
            highest = new_highest

    denominator = tl.maximum(tl.max(total, 1), 1e-30)  # a split may get no keys
    inside = row < count * QUERIES
    split_start = split * tokens * (KV_HEADS * QUERIES)
    tl.store(out_ptr + split_start * SIZE + q_index, weighted * tl.div_rn(1.0, denominator)[:, None], inside[:, None])
    log_sum = (highest + tl.log2(denominator)) * 0.6931471805599453
    tl.store(log_sum_ptr + split_start + head * tokens + start + query, log_sum, inside)


@triton.jit
def _merge_kernel(
    parts_ptr: tl.tensor, log_sum_ptr: tl.tensor, out_ptr: tl.tensor, SPLITS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1)
    tokens = tl.num_programs(0)
    heads = tl.num_programs(1)
    split = tl.arange(0, SPLITS)
    index = (token * heads + head) * SIZE + tl.arange(0, SIZE)
    log_sum = tl.load(log_sum_ptr + (split * heads + head) * tokens + token)
    weights = tl.exp(log_sum - tl.max(log_sum))
    parts = tl.load(parts_ptr + split[:, None] * (tokens * heads * SIZE) + index)
    tl.store(out_ptr + index, tl.sum(parts * weights[:, None], 0) / tl.sum(weights))
