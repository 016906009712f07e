"""Causal attention to latents that all heads share, with the same bits in training, prefill and decode.

A head's sum of 512 values leaves no registers for the second state that `attention.py` folds chunks with. So this is
two plain GEMMs for each query, whose rows are its heads. The first stores the scores and finds the highest. The second
weighs the latents, and walks the keys in order. No tile changes a bit of either.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import Attended, Sequences
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.backends.triton.linear import MatmulTile, row_products
from nvfp4_rl.families.mixers import PAGE

_LN_2 = tl.constexpr(math.log(2))
_PAGE = tl.constexpr(PAGE)
_KEY_STEP = 128  # a row of scores is a multiple of this, and so of every tile's keys
_MOST_QUERIES = 65535  # a grid's limit
_UNSPECIALIZED = {
    "do_not_specialize": ["first", "pages_stride"],
    "do_not_specialize_on_alignment": ["key_starts_ptr", "pages_ptr"],
}


class MixingTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    buffers: int  # pages that are read at a time


class LatentTiles(NamedTuple):
    scoring: MatmulTile  # its columns are keys
    mixing: MixingTile


def attend_to_latents(
    q: Tensor, latents: Tensor, rank: int, sequences: Sequences, scale: float, tiles: LatentTiles, score_bytes: int
) -> Attended:
    tokens, heads, size = q.shape
    keys = triton.cdiv(sequences.most_keys, _KEY_STEP) * _KEY_STEP
    at_a_time = max(min(score_bytes // (4 * heads * keys), tokens, _MOST_QUERIES), 1)
    sequence, seen = sequences.by_query
    out = q.new_empty(tokens, heads, rank)
    log_sum = q.new_empty(tokens, heads, dtype=torch.float32)
    common = {
        "latents_ptr": latents,
        "scores_ptr": q.new_empty(at_a_time, heads, keys, dtype=torch.float32),
        "highest_ptr": torch.full_like(log_sum, -math.inf),
        "sequence_ptr": sequence,
        "seen_ptr": seen,
        "key_starts_ptr": sequences.key_starts,
        "pages_ptr": sequences.pages,
        "pages_stride": 0 if sequences.pages is None else sequences.pages.stride(0),
        "keys": keys,
        "HEADS": heads,
        "SIZE": size,
        "enable_fp_fusion": False,
        "launch_pdl": can_overlap(),
    }
    scoring, mixing = tiles
    for first in range(0, tokens, at_a_time):
        queries = min(at_a_time, tokens - first)
        _scoring_kernel[(keys // scoring.columns, triton.cdiv(heads, scoring.rows), queries)](
            q_ptr=q.contiguous(),
            first=first,
            scale=scale * math.log2(math.e),
            ROWS=scoring.rows,
            KEYS=scoring.columns,
            DEPTH=scoring.depth,
            num_warps=scoring.warps,
            num_stages=scoring.buffers,
            **common,
        )
        _mixing_kernel[(rank // mixing.columns, triton.cdiv(heads, mixing.rows), queries)](
            out_ptr=out,
            log_sum_ptr=log_sum,
            first=first,
            RANK=rank,
            ROWS=mixing.rows,
            COLUMNS=mixing.columns,
            BUFFERS=mixing.buffers,
            num_warps=mixing.warps,
            **common,
        )
    return Attended(out, log_sum.T.contiguous() if sequences.pages is None else None)


@triton.jit(**_UNSPECIALIZED)
def _scoring_kernel(
    q_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    highest_ptr: tl.tensor,
    sequence_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    pages_stride: tl.tensor,
    first: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    await_inputs()
    query = first + tl.program_id(2)
    seen = tl.load(seen_ptr + query)
    if tl.program_id(0) * KEYS >= seen:
        return
    key = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    head = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), HEADS - 1)  # spare rows repeat the last head
    read = tl.minimum(key, seen - 1)
    if pages_ptr is None:
        slots = tl.load(key_starts_ptr + tl.load(sequence_ptr + query)) + read
    else:
        slots = tl.load(pages_ptr + tl.load(sequence_ptr + query) * pages_stride + read // _PAGE) * _PAGE + read % _PAGE
    q_rows = q_ptr + (query.to(tl.int64) * HEADS + head) * SIZE
    scores = row_products(q_rows, latents_ptr + slots.to(tl.int64) * SIZE, SIZE, DEPTH) * scale
    scores = tl.where(key < seen, scores, -float("inf"))
    tl.store(scores_ptr + (tl.program_id(2) * HEADS + head)[:, None] * keys + key, scores)
    tl.atomic_max(highest_ptr + query * HEADS + head, tl.max(scores, 1), sem="relaxed")  # the same in any order


@triton.jit(**_UNSPECIALIZED)
def _mixing_kernel(
    latents_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    highest_ptr: tl.tensor,
    sequence_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    pages_stride: tl.tensor,
    first: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BUFFERS: tl.constexpr,
) -> None:
    """The tensor cores sum the denominator too, since the order of `tl.sum` would depend on the tile."""
    await_inputs()
    query = first + tl.program_id(2)
    seen = tl.load(seen_ptr + query)
    first_slot = tl.load(key_starts_ptr + tl.load(sequence_ptr + query)) if pages_ptr is None else 0
    first_page = tl.load(sequence_ptr + query) * pages_stride
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    head = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), HEADS - 1)
    row = query.to(tl.int64) * HEADS + head
    highest = tl.load(highest_ptr + row)
    score_rows = scores_ptr + (tl.program_id(2) * HEADS + head)[:, None] * keys
    ones = tl.full((_PAGE, 16), 1.0, latents_ptr.dtype.element_ty)
    weighted = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = tl.zeros((ROWS, 16), tl.float32)
    place = tl.arange(0, _PAGE)
    for page in tl.range(0, tl.cdiv(seen, _PAGE), num_stages=BUFFERS):
        slot = first_slot + page * _PAGE if pages_ptr is None else tl.load(pages_ptr + first_page + page) * _PAGE
        key = page * _PAGE + place
        tile = latents_ptr + slot.to(tl.int64) * SIZE + (place[:, None] * SIZE + column)
        values = tl.load(tile, (key < seen)[:, None], 0.0)
        weights = tl.exp2(tl.load(score_rows + key) - highest[:, None]).to(values.dtype)
        weighted = tl.dot(weights, values, weighted)
        total = tl.dot(weights, ones, total)
    denominator = tl.max(total, 1)
    tl.store(out_ptr + row[:, None] * RANK + column, weighted * tl.div_rn(1.0, denominator)[:, None])
    if tl.program_id(0) == 0:
        tl.store(log_sum_ptr + row, (highest + tl.log2(denominator)) * _LN_2)
