"""Causal attention over packed sequences, with the same bits in training, prefill and decode.

This is for the chips and heads that `cuda/attention.cu` does not cover. One kernel serves all three.
A query walks its keys in tiles that begin at multiples of `PAGE`, so it meets the same tiles wherever it is computed.
At each multiple of `CHUNK` it starts afresh, and the chunks' states are folded from left to right. So it changes no
bit whether one program takes all chunks, or many share them and a second kernel folds.

The softmax's denominator is summed by the tensor cores too, since the order of `tl.sum` would depend on the shape of
the query tile. A sink is the state that the fold begins with. Tiles before a window change nothing, and are left out.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.fp8_cache import is_fp8
from nvfp4_rl.backends.operands import Sequences, Softmax
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.backends.triton.fp8_cache import head_start, load_page
from nvfp4_rl.families.mixers import PAGE

CHUNK = 512  # keys
_ROWS = 64  # with fewer, some chips would use another instruction
_MOST_COLUMNS = 128  # of the values, for one program. More would not fit into its registers

# The highest score of no keys. Folding such a state changes nothing, where minus infinity less itself would be NaN.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LN_2 = tl.constexpr(math.log(2))


def most_rows(q: Tensor, k: Tensor, sequences: Sequences) -> int:
    """Return the most rows that one sequence has for one key/value head. A row is one query head of one token."""
    return sequences.most_queries * (q.shape[1] // k.shape[1])


def most_chunks(pages: Tensor) -> int:
    return triton.cdiv(pages.shape[1] * PAGE, CHUNK)


def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """Return the output, and the log of the softmax's denominator as `[heads, tokens]`."""
    out = torch.empty_like(q)
    log_sum = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    _launch(q, k, v, sequences, softmax, 1, out, log_sum)
    return out, log_sum


def attend_in_shares(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax, shares: int) -> Tensor:
    """For few queries of each paged sequence, whose chunks are dealt to `shares` programs, at least two."""
    assert sequences.pages is not None and softmax.window is None
    tokens, heads, size = q.shape
    chunks = most_chunks(sequences.pages)
    weighted = q.new_empty(chunks, tokens, heads, size, dtype=torch.float32)
    sums = weighted.new_empty(chunks, tokens, heads, 2)
    _launch(q, k, v, sequences, softmax, shares, weighted, sums)
    out = torch.empty_like(q)
    _fold_kernel[(tokens, heads)](
        weighted_ptr=weighted,
        sums_ptr=sums,
        lengths_ptr=sequences.key_lengths if sequences.most_queries == 1 else sequences.by_query[1],
        sinks_ptr=softmax.sinks,
        out_ptr=out,
        SIZE=size,
        CHUNK=CHUNK,
        AT_ONCE=16,
        num_warps=4,
        enable_fp_fusion=False,
        launch_pdl=can_overlap(),
    )
    return out


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    softmax: Softmax,
    shares: int,
    out: Tensor,
    sums: Tensor,
) -> None:
    tokens, heads, size = q.shape
    kv_heads = k.shape[1]
    pages = sequences.pages
    columns = min(size, _MOST_COLUMNS)
    row_tiles = triton.cdiv(most_rows(q, k, sequences), _ROWS)
    _attention_kernel[(row_tiles * kv_heads * (size // columns), len(sequences.key_lengths), shares)](
        q_ptr=q,
        k_ptr=k,
        v_ptr=v,
        starts_ptr=sequences.query_starts,
        lengths_ptr=sequences.key_lengths,
        key_starts_ptr=sequences.key_starts,
        pages_ptr=pages,
        out_ptr=out,
        sums_ptr=sums,
        sinks_ptr=softmax.sinks,
        scale=softmax.scale * math.log2(math.e),
        tokens=tokens,
        pages_stride=0 if pages is None else pages.stride(0),
        KV_HEADS=kv_heads,
        QUERIES=heads // kv_heads,
        SIZE=size,
        COLUMNS=columns,
        WINDOW=softmax.window,
        ROWS=_ROWS,
        KEYS=PAGE,
        CHUNK_TILES=CHUNK // PAGE,
        FOLDS=shares == 1,
        FP8=is_fp8(k),
        num_warps=4,
        num_stages=3 if size == columns else 1 if is_fp8(k) else 2,  # what fits every chip's shared memory
        enable_fp_fusion=False,
        launch_pdl=can_overlap(),
    )


@triton.jit(
    do_not_specialize=["tokens", "pages_stride"],
    do_not_specialize_on_alignment=["starts_ptr", "lengths_ptr", "key_starts_ptr", "pages_ptr"],
)
def _attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    pages_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK_TILES: tl.constexpr,
    FOLDS: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """A program's rows share a key/value head, of whose values it takes some `COLUMNS`.

    If it `FOLDS`, it writes outputs to `out` and the logs of their denominators to `sums`. If not, it writes each
    chunk's state: the weighted values to `out`, and the highest score and the sum of weights to `sums`.
    """
    await_inputs()
    HEADS: tl.constexpr = KV_HEADS * QUERIES
    PARTS: tl.constexpr = SIZE // COLUMNS
    kv_head = tl.program_id(0) // PARTS % KV_HEADS
    sequence = tl.program_id(1)
    first_row = (
        (tl.num_programs(0) - 1 - tl.program_id(0)) // (PARTS * KV_HEADS) * ROWS
    )  # the longest work starts first
    start = tl.load(starts_ptr + sequence)
    length = tl.load(lengths_ptr + sequence)
    count = tl.load(starts_ptr + sequence + 1) - start
    # Tiles up to `diagonal` are visible to every row and need no mask.
    diagonal = (length - count + first_row // QUERIES + 1) // KEYS
    tiles = (length - count + tl.minimum((first_row + ROWS - 1) // QUERIES, count - 1)) // KEYS + 1
    first_tile = 0
    if WINDOW is not None:
        first_tile = tl.maximum(length - count + first_row // QUERIES + 1 - WINDOW, 0) // KEYS
        diagonal = 0
    span = tiles if FOLDS else CHUNK_TILES
    if first_row >= count * QUERIES or tl.program_id(2) * span >= tiles:
        return
    row = first_row + tl.arange(0, ROWS)
    inside = row < count * QUERIES
    query = tl.minimum(row // QUERIES, count - 1)
    head = kv_head * QUERIES + row % QUERIES
    position = length - count + query
    first_column = tl.program_id(0) % PARTS * COLUMNS
    column = first_column + tl.arange(0, COLUMNS)
    q_row = (start + query).to(tl.int64) * HEADS + head
    q = tl.load(q_ptr + q_row[:, None] * SIZE + tl.arange(0, SIZE))

    first_slot = tl.load(key_starts_ptr + sequence) if pages_ptr is None else 0
    kv_starts = (tl.arange(0, KEYS)[:, None] * KV_HEADS + kv_head) * SIZE
    k_index, v_index = kv_starts + tl.arange(0, SIZE), kv_starts + column
    ones = tl.full((KEYS, 16), 1.0, q.dtype)
    for begin in range(first_tile + tl.program_id(2) * span, tiles, tl.num_programs(2) * span):
        end = tl.minimum(begin + span, tiles)
        first_masked = tl.minimum(tl.maximum(begin, diagonal), end)
        folded = _first_state(sinks_ptr, head, COLUMNS)
        highest, _, weighted = _first_state(None, head, COLUMNS)
        total = tl.zeros((ROWS, 16), tl.float32)
        # The tiles of all chunks are one loop, since a nested one would stop reading ahead at each chunk's end.
        for masked in tl.static_range(2):
            for tile in range(first_masked if masked else begin, end if masked else first_masked):
                if pages_ptr is None:
                    slot = first_slot + tile * KEYS
                else:
                    slot = tl.load(pages_ptr + sequence * pages_stride + tile) * KEYS
                offset = slot.to(tl.int64) * (KV_HEADS * SIZE)
                key = tile * KEYS + tl.arange(0, KEYS)
                if FP8:
                    own = head_start(slot, kv_head, KV_HEADS, SIZE)
                    k = load_page(k_ptr + own, 0, key < length, SIZE, SIZE).to(q.dtype)
                    v = load_page(v_ptr + own, first_column, key < length, COLUMNS, SIZE).to(q.dtype)
                elif masked:
                    k = tl.load(k_ptr + offset + k_index, (key < length)[:, None], 0.0)
                    v = tl.load(v_ptr + offset + v_index, (key < length)[:, None], 0.0)
                else:
                    k, v = tl.load(k_ptr + offset + k_index), tl.load(v_ptr + offset + v_index)
                scores = tl.dot(q, tl.trans(k))
                if masked:
                    is_visible = key <= position[:, None]
                    if WINDOW is not None:
                        is_visible &= key > position[:, None] - WINDOW
                    scores = tl.where(is_visible, scores, -float("inf"))
                if FOLDS and tile % CHUNK_TILES == 0 and tile > 0:
                    folded = _fold(folded, (highest, tl.max(total, 1), weighted))
                    highest = tl.full((ROWS,), _NO_SCORE, tl.float32)  # so that `decay` wipes the rest
                new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
                weights = tl.exp2(tl.fma(scores, scale, -new_highest[:, None])).to(v.dtype)
                decay = tl.where(highest == _NO_SCORE, 0.0, tl.exp2(highest - new_highest))[:, None]
                weighted = tl.dot(weights, v, weighted * decay)
                total = tl.dot(weights, ones, total * decay)
                highest = new_highest

        state = highest, tl.max(total, 1), weighted
        if FOLDS:
            highest, denominator, weighted = _fold(folded, state)
            tl.store(out_ptr + q_row[:, None] * SIZE + column, _divide(weighted, denominator), inside[:, None])
            tl.store(sums_ptr + head * tokens + start + query, (highest + tl.log2(denominator)) * _LN_2, inside)
        else:
            place = begin // CHUNK_TILES * tokens * HEADS + q_row
            tl.store(sums_ptr + place * 2, state[0], inside)
            tl.store(sums_ptr + place * 2 + 1, state[1], inside)
            tl.store(out_ptr + place[:, None] * SIZE + column, state[2], inside[:, None])


@triton.jit(do_not_specialize_on_alignment=["lengths_ptr"])
def _fold_kernel(
    weighted_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    await_inputs()
    rows = tl.num_programs(0) * tl.num_programs(1)
    row = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1) + tl.arange(0, 1)
    column = tl.arange(0, SIZE)
    chunks = tl.cdiv(tl.load(lengths_ptr + tl.program_id(0)), CHUNK)
    folded = _first_state(sinks_ptr, tl.program_id(1) + tl.arange(0, 1), SIZE)
    for first in range(0, chunks, AT_ONCE):
        for step in tl.static_range(AT_ONCE):  # unrolled, so that the loads overlap
            exists = first + step < chunks
            place = (first + step) * rows + row
            highest = tl.load(sums_ptr + place * 2, exists, _NO_SCORE)
            total = tl.load(sums_ptr + place * 2 + 1, exists, 0.0)
            weighted = tl.load(weighted_ptr + place[:, None] * SIZE + column, exists, 0.0)
            folded = _fold(folded, (highest, total, weighted))
    _, denominator, weighted = folded
    tl.store(out_ptr + row[:, None] * SIZE + column, _divide(weighted, denominator))


@triton.jit
def _first_state(sinks_ptr: tl.tensor, head: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """A state is each row's highest score, and relative to that its sum of weights and of weighted values."""
    highest, total = tl.full(head.shape, _NO_SCORE, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks_ptr is not None:
        highest, total = tl.load(sinks_ptr + head).to(tl.float32) * _LOG2_E, total + 1
    return highest, total, tl.zeros((head.shape[0], COLUMNS), tl.float32)


@triton.jit
def _fold(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    earlier_highest, earlier_total, earlier_weighted = earlier
    later_highest, later_total, later_weighted = later
    highest = tl.maximum(earlier_highest, later_highest)
    earlier_share = tl.exp2(earlier_highest - highest)
    later_share = tl.exp2(later_highest - highest)
    total = tl.fma(later_total, later_share, earlier_total * earlier_share)
    weighted = tl.fma(later_weighted, later_share[:, None], earlier_weighted * earlier_share[:, None])
    return highest, total, weighted


@triton.jit
def _divide(weighted: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    return weighted * tl.div_rn(1.0, denominator)[:, None]
